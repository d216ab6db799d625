"""The front ends: the OpenAI-compatible HTTP server, the gRPC server and the dashboard's page.

They only translate wire formats. `orchestrator.service` validates requests and runs them. Start
with `http/server.py` or `grpc/server.py`. The modules at this level serve both ports.
"""
