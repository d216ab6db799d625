"""A cluster on a fake clock. It knows nothing of workloads, of when faults come, or of what is checked."""
