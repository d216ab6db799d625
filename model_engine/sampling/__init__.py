"""Sampling and stop rules, which depend on the request and its tokens so far and on nothing else.

Read `sampler.py` first; `cuda_sampler.py` does the same on a GPU. The scheduler calls `rules.py` to
say how each token is sampled and when a sequence ends. The model runners call `logits_pipeline.py`
for everything besides a plain token, such as logit bias, grammar masks and log-probs.
"""
