"""Quantisation of weights and KV to 8 bits: FP8 and int8.

`methods.py` says which formats there are, and `scaled_weight.py` holds the tensors. Read them in
that order. Their matmuls are in `kernels/`.
"""
