"""Quantization of weights and KV to 8 bits."""
