"""Model runners, which execute the scheduler's step plans on a CPU or a GPU."""
