"""The layers that models share. Read `parallel.py` first.

A layer is a plain callable, not an `nn.Module`. It loads its weights from a WeightLoader as it is
built, and computes through the kernel interface. The decoder's attention and MLP are in
`models/decoder.py`.
"""
