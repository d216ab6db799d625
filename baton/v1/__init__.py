"""gRPC stubs, generated from proto/baton/v1 by `make stubs`."""
