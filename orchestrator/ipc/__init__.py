"""The TCP connection between the orchestrator and each worker, and its msgpack codec.

Commands and reports take this way and not Ray's, where each call costs about a millisecond. Read
worker_connection.py first, which is the orchestrator's end. worker_server.py is the worker's.
"""
