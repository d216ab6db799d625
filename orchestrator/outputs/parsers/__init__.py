"""Streaming parsers that split a chat's output into reasoning, text and tool calls.

Start with `ChatOutputParser` in chat_output_parser.py. To add a tool-call format, see
tool_formats.py.
"""
