"""The generation (decode) role: reserves blocks, receives a prompt's KV and decodes, in role.py."""
