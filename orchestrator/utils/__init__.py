"""Small helpers for the process and its host: addresses, thread pools, back-off and the like.

The modules are independent of each other. thread_pools.py is the only one on a request's path.
"""
