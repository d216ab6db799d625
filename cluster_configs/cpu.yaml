# One context and one generation worker on CPU; KV moves over gloo. Every key is in docs/reference/configuration.md.
#   baton serve --config cluster_configs/cpu.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu

# Worker keys at the top level apply to every section.
kv_cache_config:
  max_tokens: 16384 # for each worker

context_servers:
  num_instances: 1
  max_num_tokens: 256 # a longer prompt is read in chunks of this size
generation_servers:
  num_instances: 1
  max_batch_size: 64
