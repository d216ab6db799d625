"""Turns a `Request` into a `TokenizedRequest`: validation, chat templates, tokenising and defaults.

Start at input_processor.py, which calls the other modules.
"""
