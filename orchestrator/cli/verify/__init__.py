"""`baton verify`. It drives the workers itself, because the dispatcher would hide a fault by computing again."""
