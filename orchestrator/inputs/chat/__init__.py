"""A chat as text: messages and tools into a prompt, and an answer into reasoning, text and tool calls."""
