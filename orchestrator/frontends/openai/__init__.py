"""OpenAI's API: its request and response formats, translated to and from Baton's own.

Start with `serving.py`, which takes a call from its body to its response. `requests.py` declares
the request fields, and `responses.py` builds the JSON that goes back.
"""
