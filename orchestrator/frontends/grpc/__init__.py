"""The gRPC front end, which serves `baton.v1`."""
