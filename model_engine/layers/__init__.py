"""The layers that every model is composed of. Read `linear.py` and `attention.py` first.

A layer is a plain callable, not an `nn.Module`. It loads its shard of the weights from a
WeightLoader as it is built, and computes through the kernel interface. Where a layer takes a
`residual`, its last kernel adds that to the output.
"""
