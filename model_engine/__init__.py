"""One engine for every role: scheduler, paged KV cache, sampling, models, kernels and the runner."""
