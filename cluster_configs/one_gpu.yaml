# One context and one generation worker that share a GPU; KV moves over NCCL.
#   baton serve --config cluster_configs/one_gpu.yaml
model: Qwen/Qwen2.5-1.5B-Instruct # each worker holds its own copy of the weights
device: cuda

kv_cache_config:
  free_gpu_memory_fraction: 0.8 # divided between the two workers

context_servers:
  num_instances: 1
  max_num_tokens: 4096
generation_servers:
  num_instances: 1
  max_batch_size: 128
