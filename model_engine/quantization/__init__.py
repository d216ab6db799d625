"""The quantisation methods. Each owns the loading, packing and product of one weight format.

Read `method.py` first. `registry.py` selects a method from a checkpoint's `quantization_config`.
"""
