"""The models: a file for each family, composed of `layers/`. Read `llama.py` first.

`registry.py` lists the families, and `resolve.py` chooses between them and `fallback/`, which runs
any other causal model as transformers' own module.
"""
