"""Structured outputs: compiles grammars with llguidance, and masks logits by them."""
