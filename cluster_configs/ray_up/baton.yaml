# Baton's settings for aws.yaml, gcp.yaml and own_machines.yaml: eight H100s for each role. See docs/how-to/launch.md.
model: Qwen/Qwen3-32B
device: cuda
accelerator_type: H100

# A node has one unit of its role for each GPU, and each rank reserves one.
context_servers:
  num_instances: 4
  tensor_parallel_size: 2
  resources: {context: 1}
  max_batch_size: 16
generation_servers:
  num_instances: 2
  tensor_parallel_size: 4
  resources: {generation: 1}
  max_batch_size: 256
