"""Structured outputs: turns JSON schemas, regexes and choices into llguidance grammars."""
