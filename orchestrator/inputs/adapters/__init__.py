"""PEFT adapters (LoRA and prompt tuning): validating their files, and keeping them for requests.

Start at registry.py.
"""
