"""The cosine and sine table of rotary position embeddings (RoPE), with long-context scaling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

RopeParameters = dict[str, Any]  # transformers' `rope_parameters`


def build_cos_sin_cache(
    parameters: RopeParameters, head_dim: int, num_positions: int
) -> np.ndarray:
    """Returns float32 [positions, 2, head_dim / 2]: each position's cosines, then its sines."""
    frequencies = float(parameters["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    slowed_share, amplitude = ROPE_SCALINGS[parameters["rope_type"]](frequencies, parameters)
    frequencies *= 1 - slowed_share + slowed_share / parameters.get("factor", 1)
    positions = np.arange(num_positions, dtype=np.float32)
    # Models were trained with the angles rounded to float32.
    angles = np.outer(positions, frequencies.astype(np.float32)).astype(np.float64)
    return (np.stack([np.cos(angles), np.sin(angles)], axis=1) * amplitude).astype(np.float32)


# A scaling returns how far each frequency is slowed, from 0 (not at all) to 1 (divided by
# `factor`), and the amplitude of the cosines and sines.


def _llama3_scaling(frequencies: np.ndarray, parameters: RopeParameters) -> tuple[Any, float]:
    turns = parameters["original_max_position_embeddings"] * frequencies / math.tau
    ramp = [parameters["low_freq_factor"], parameters["high_freq_factor"]]
    return np.interp(turns, ramp, [1, 0]), 1.0


def _yarn_scaling(frequencies: np.ndarray, parameters: RopeParameters) -> tuple[Any, float]:
    num_pairs = len(frequencies)

    def find_correction_dim(turns: float) -> float:
        """Returns the index of the pair that makes this many turns over the original context."""
        inverse_frequency = parameters["original_max_position_embeddings"] / turns / math.tau
        return num_pairs * math.log(inverse_frequency, parameters["rope_theta"])

    def get_mscale(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(parameters["factor"], 1))

    fast = find_correction_dim(parameters.get("beta_fast") or 32)
    slow = find_correction_dim(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * num_pairs - 1)
    slowed_share = np.clip((np.arange(num_pairs) - fast) / (slow - fast or 0.001), 0, 1)

    mscale = parameters.get("mscale")
    mscale_all_dim = parameters.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        amplitude = get_mscale(mscale) / get_mscale(mscale_all_dim)
    else:
        amplitude = get_mscale(1)
    return slowed_share, parameters.get("attention_factor") or amplitude


ROPE_SCALINGS: dict[str, Callable[[np.ndarray, RopeParameters], tuple[Any, float]]] = {
    "default": lambda frequencies, parameters: (0, 1.0),
    "linear": lambda frequencies, parameters: (1, 1.0),
    "llama3": _llama3_scaling,
    "yarn": _yarn_scaling,
}
