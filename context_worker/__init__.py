"""The context (prefill) role: computes a prompt's KV, holds it and sends it. Read role.py first."""
