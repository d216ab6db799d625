"""Benchmarks of Baton. Run each from the repository root, as in `python -m benchmarks.speed`.

Read speed.py first. Most benchmarks start real servers and share these modules: server.py starts
and stops a server, contenders.py has several take turns, exact.py sends checked load, and tables.py
prints the results.
"""
