"""An engine's settings and its model's shape, as plain data.

Read `model_spec.py` first. A *spec* holds what Baton needs of a transformers config. The
orchestrator makes it and sends it to the workers inside `EngineSettings`.
"""
