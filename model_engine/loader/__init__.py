"""Loads a checkpoint's tensors into the form that the kernels take.

Read `weight_loader.py` first: every model builds its layers through a WeightLoader.
"""
