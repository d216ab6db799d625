"""The HTTP front end: routes, request bodies and connections. Start with `server.py`.

The JSON formats that the routes speak are in `orchestrator.frontends.openai`.
"""
