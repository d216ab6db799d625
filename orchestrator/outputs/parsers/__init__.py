"""Streaming parsers that split a chat completion into reasoning, content and tool calls."""
