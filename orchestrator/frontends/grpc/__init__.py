"""The gRPC front end, which serves `baton.v1`. Start with `server.py`."""
