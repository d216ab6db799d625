"""The fallback: runs a causal model that has no file of its own as transformers' module.

Baton's kernels take over its matmuls, embeddings, norms and attention. The rest runs in torch.

- `trace.py` runs in the orchestrator, with no weights. It makes the spec, or refuses the model.
- `model.py` is the worker's model, and `kernel_mode.py` routes its calls to the kernels.
- `self_check.py` compares that with transformers' own attention, as the worker starts.

A step's tokens go in as a batch of sequences of one token each, with their positions. So only
attention can pass anything from one token to another, and no request can reach another's.
"""
