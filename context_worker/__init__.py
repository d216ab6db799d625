"""The context role: prefill, hold under a lease, send, release."""
