"""Where a request is validated and tokenised, and its defaults are filled in."""
