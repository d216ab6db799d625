"""Chat templates: turns a chat's messages and tools into a prompt.

Start with `ChatTemplate` in template.py. The model's output is parsed in
`orchestrator.outputs.parsers`.
"""
