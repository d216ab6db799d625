"""Runs a model's encoder or vision tower, just before the steps that need its output.

Read `encoder_loader.py` first. It wraps a model runner in an `ImageRunner` for a vision-language
model, or in an `EncoderRunner` for an encoder-decoder model such as T5 or Whisper.
"""
