"""The benchmark of speculative decoding. Read __main__.py first; prompts.py has its prompts."""
