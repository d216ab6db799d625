"""Image, audio and encoder inputs: decoding, checking, and their tokens in the prompt."""
