"""Structured outputs (guided decoding): turns schemas, regexes and choices into grammars.

Start with grammars.py. A JSON schema first goes through schema_rewriter.py, which the other
`schema_*` and `regex_*` modules serve. grammar_checker.py then test-compiles the grammar with
llguidance, and the workers enforce it in `model_engine.structured_outputs`.
"""
