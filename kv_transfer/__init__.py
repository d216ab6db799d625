"""Moving KV blocks from one worker to another: the plan, leases, links, and the gloo and NCCL transports."""
