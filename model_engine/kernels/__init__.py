"""The arithmetic of a model: one interface, a PyTorch reference, and CPU and CUDA back ends.

Read `interface.py` first. `reference.py` shows in plain PyTorch what each kernel computes. `cpu/`
has the Numba kernels, and `cuda/` the Triton ones.
"""
