"""The model architectures, written against the kernel interface.

Read `decoder.py` first: one Decoder runs every decoder-only family, by the flags in its ModelSpec.
`registry.py` lists the supported families.
"""
