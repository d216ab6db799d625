"""Gives a model's layers their weights as they are built. Read `weight_loader.py` first."""
