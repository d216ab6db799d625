"""Multimodal and encoder inputs: decoding and validating them, and their tokens in the prompt.

Start at images.py for vision models, and at encoder_inputs.py for encoder-decoder models, which
speech.py builds on for Whisper. The audio_*.py modules serve the transcription endpoints.
"""
