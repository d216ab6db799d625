"""The paged KV cache: block allocation, prefix caching, sliding windows and the host tier.

Read manager.py first. Only tensors.py, host_tensors.py and slices.py touch memory. The rest is
bookkeeping on block numbers, with no torch.
"""
