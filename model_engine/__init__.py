"""The inference engine that every worker runs, whether it does prefill, decode or both.

Read `step_plan.py` first: it is what the scheduler (`scheduler/`) hands to a model runner
(`runner/`) at each step. `engine.py` loads a model and builds those two.
"""
