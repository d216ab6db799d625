"""Reads a checkpoint's tensors, and fingerprints them. It knows nothing of models or kernels."""

# This is here because the orchestrator needs it before it has imported torch.
MEDUSA_FILE = "medusa_lm_head.safetensors"
