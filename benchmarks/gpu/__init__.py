"""The engine and the KV links on a GPU, beside the card's own limits. Needs neither Ray nor a download."""
