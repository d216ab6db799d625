"""Reads a checkpoint's tensors into the form that the kernels take."""
