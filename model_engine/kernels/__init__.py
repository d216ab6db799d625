"""The arithmetic of a model: one interface, a PyTorch reference, and tuned back ends for CPU and CUDA."""
