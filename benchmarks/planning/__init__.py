"""The planner against real clusters, its curves for many GPUs, and rebalancing in its simulator."""
