"""Structured outputs in a worker: compiles grammars with llguidance, and computes token masks.

Start with grammar_manager.py. The grammars come from `orchestrator.inputs.structured_outputs`.
"""
