"""A request's life in the orchestrator: validation, routing, hand-off, text and responses."""
