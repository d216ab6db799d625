"""An engine's settings and its model's shape, as plain data."""
