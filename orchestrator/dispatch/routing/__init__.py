"""Routing: which worker gets a request, and what the orchestrator knows of each worker.

Read routers.py first, for the policies. worker_pool.py narrows down the candidates for them.
"""
