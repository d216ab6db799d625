"""The load generator behind `baton bench` and benchmarks/. It knows servers only through OpenAI's HTTP API."""
