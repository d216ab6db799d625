"""The specs of the Llama 3 models that the planning benchmarks simulate, but never load."""

from benchmarks.gpu.workloads import LLAMA_3_8B
from benchmarks.model_specs import change_spec

_LONG = change_spec(LLAMA_3_8B, max_positions=131072)
MODELS = {
    "8B": _LONG,
    "70B": change_spec(
        _LONG, hidden_size=8192, intermediate_size=28672, num_layers=80, num_heads=64
    ),
}
