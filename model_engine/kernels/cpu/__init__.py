"""The CPU back end: Numba kernels over packed weights, with float32 sums in one fixed order."""
