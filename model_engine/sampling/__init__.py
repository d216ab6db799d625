"""Choosing tokens and ending sequences, from the task and the tokens so far and nothing else."""
