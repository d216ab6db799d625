"""Model runners, which execute the scheduler's step plans on a CPU or a GPU.

Read `model_runner.py` (the CPU's) first, and then `cuda_model_runner.py`. Both build the model's
input with `prepare_inputs.py`. Each runner is a `StepRunner`: a worker calls `launch` with a plan,
and later `collect` for its outcomes.
"""
