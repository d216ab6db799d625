"""Benchmarks of other kinds of model, through HTTP: embeddings, T5 and vision-language models.

Read turns.py first, which has what they share.
"""
