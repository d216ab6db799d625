"""Turns images and encoders' inputs into rows, just before the steps that need them."""
