"""gRPC and HTTP. Both only translate: the service validates and runs."""
