"""Reads and checks the served model's files, and derives the workers' settings from them."""
