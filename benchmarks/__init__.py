"""Measurements of running servers, through HTTP. Run them from the repository root: `speed` and `startup`."""
