"""PEFT adapters: reading them, keeping them by name or task ID, and getting them to the workers."""
