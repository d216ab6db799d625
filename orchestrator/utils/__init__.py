"""Small helpers about the process and the host, which know nothing of requests."""
