"""Rotary position tables, with the long-context scalings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Parameters = dict[str, Any]


def rotary_table(parameters: Parameters, head_size: int, num_positions: int) -> np.ndarray:
    """Float32 [positions, 2, head size / 2]: cosines, then sines."""
    frequencies = float(parameters["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    slowed_share, amplitude = ROTARY_TYPES[parameters["rope_type"]](frequencies, parameters)
    frequencies *= 1 - slowed_share + slowed_share / parameters.get("factor", 1)
    # Models were trained with the angles rounded to float32.
    angles = np.outer(
        np.arange(num_positions, dtype=np.float32), frequencies.astype(np.float32)
    ).astype(np.float64)
    return (np.stack([np.cos(angles), np.sin(angles)], axis=1) * amplitude).astype(np.float32)


# A scaling says how far each frequency is slowed by `factor`, from 0 to 1, and gives the tables' amplitude.


def _llama3(frequencies: np.ndarray, parameters: Parameters) -> tuple[Any, float]:
    turns = parameters["original_max_position_embeddings"] * frequencies / math.tau
    return np.interp(
        turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0]
    ), 1.0


def _yarn(frequencies: np.ndarray, parameters: Parameters) -> tuple[Any, float]:
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(
            parameters["original_max_position_embeddings"] / turns / math.tau,
            parameters["rope_theta"],
        )

    def amplitude_at(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters["factor"], 1))

    fast = pair_that_makes(parameters.get("beta_fast") or 32)
    slow = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * pairs - 1)
    slowed_share = np.clip((np.arange(pairs) - fast) / (slow - fast or 0.001), 0, 1)

    weights = parameters.get("mscale"), parameters.get("mscale_all_dim")
    amplitude = (
        amplitude_at(weights[0]) / amplitude_at(weights[1])
        if weights[0] and weights[1]
        else amplitude_at(1)
    )
    return slowed_share, parameters.get("attention_factor") or amplitude


ROTARY_TYPES: dict[str, Callable[[np.ndarray, Parameters], tuple[Any, float]]] = {
    "default": lambda frequencies, parameters: (0, 1.0),
    "linear": lambda frequencies, parameters: (1, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
