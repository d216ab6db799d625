"""Model architectures: their shapes, their checkpoints and the decoder that runs them."""
