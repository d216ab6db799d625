"""Embeddings, T5 and images, each through HTTP."""
