"""Measures how much KV is reused, and what finding it costs."""
