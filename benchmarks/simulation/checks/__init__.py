"""The invariants that must hold in every run, a module for each subject.

The checks watch the cluster's hooks, and raise ViolationError as soon as one fails. Read outputs.py
first.
"""
