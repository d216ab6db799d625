"""Benchmarks of prefix caching: how much KV is reused, and what finding it costs.

Read trace.py first, which compares routers' hit rates. chats.py measures multi-turn chats,
host_tier.py KV that was offloaded to the host, and routing.py the router's own cost.
"""
