"""Guesses the next tokens, so that one step can check several. A guess stands only if it is what would be drawn."""
