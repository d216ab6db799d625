"""Which worker gets a request, and what that choice rests on."""
