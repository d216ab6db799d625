"""The dashboard's static page (`page/`), and the routes that serve it (`files.py`).

The page's data comes from `orchestrator.monitoring.dashboard`.
"""
