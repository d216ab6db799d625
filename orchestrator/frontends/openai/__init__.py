"""OpenAI's API: its request and response shapes, to and from Baton's own."""
