# Four workers with one GPU each; KV moves over NCCL. With fewer GPUs, workers share them.
#   baton serve --config cluster_configs/multi_gpu.yaml
model: Qwen/Qwen2.5-7B-Instruct # for one that needs several GPUs, set tensor_parallel_size
device: cuda

# Long prompts call for more context workers, long answers for more generation workers.
context_servers:
  num_instances: 2
  max_batch_size: 16
  max_num_tokens: 8192
generation_servers:
  num_instances: 2
  max_batch_size: 256
