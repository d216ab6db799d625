"""The load generator behind `baton bench` and benchmarks/. Read job.py first.

It knows a server only through OpenAI's HTTP API, so it measures vLLM or SGLang as it does Baton.
A *gap* is the time between two streamed chunks, which vLLM calls inter-token latency (ITL).
"""
