"""The paged KV cache: the allocator, the prefix index and block tables on plain integers, and the tensors."""
