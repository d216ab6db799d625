"""Measurements of whole servers, through HTTP. Run each from the repository root: `python -m benchmarks.speed`."""
