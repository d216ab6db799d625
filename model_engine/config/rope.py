"""The cosine and sine table of rotary position embeddings (RoPE), with long-context scaling."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from model_engine.config.model_config import ModelConfig

_POSITIONS_AT_ONCE = 4096  # a table can have millions, and its float64 form must not be held whole


def compute_frequencies(
    parameters: ModelConfig, rotary_dim: int, max_positions: int
) -> tuple[np.ndarray, float]:
    """Returns each pair's angle per position, and the amplitude of the cosines and sines.

    `parameters` are transformers' `rope_parameters`, after `complete_rope_parameters`.
    """
    frequencies = float(parameters.rope_theta) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    if parameters.rope_type == "longrope":
        return _longrope_scaling(frequencies, parameters, max_positions)
    if parameters.rope_type == "proportional":  # only the fastest pairs turn
        frequencies[int(parameters.get("partial_rotary_factor", 1) * rotary_dim // 2) :] = 0
    slowed_share, amplitude = parameters.look_up("rope_type", _SCALINGS)(frequencies, parameters)
    return frequencies * (1 - slowed_share + slowed_share / parameters.get("factor", 1)), amplitude


def build_cos_sin_cache(
    frequencies: np.ndarray, amplitude: float, num_positions: int
) -> np.ndarray:
    """Returns float32 [positions, 2, pairs]: each position's cosines, then its sines."""
    table = np.empty((num_positions, 2, len(frequencies)), np.float32)
    for start in range(0, num_positions, _POSITIONS_AT_ONCE):
        rows = table[start : start + _POSITIONS_AT_ONCE]
        positions = np.arange(start, start + len(rows)).astype(np.float32)
        # Models were trained with the angles rounded to float32.
        angles = np.outer(positions, frequencies.astype(np.float32)).astype(np.float64)
        rows[:, 0] = np.cos(angles) * amplitude
        rows[:, 1] = np.sin(angles) * amplitude
    return table


def list_rope_parameters(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a config's `rope_parameters`: none, one set, or a set for each type of layer."""
    parameters = config.get("rope_parameters") or {}
    sets = [parameters] if "rope_type" in parameters else parameters.values()
    return [rope for rope in sets if isinstance(rope, dict) and "rope_type" in rope]


def complete_rope_parameters(config: Mapping[str, Any]) -> None:
    """Fills in the `factor` of YaRN and LongRoPE where it is left out, as transformers does."""
    for rope in list_rope_parameters(config):
        if rope["rope_type"] in ("yarn", "longrope") and not rope.get("factor"):
            original = rope["original_max_position_embeddings"]
            rope["factor"] = config["max_position_embeddings"] / original


def count_positions(config: ModelConfig) -> int:
    """Returns the longest sequence: `max_position_embeddings`, or more if YaRN reaches further."""
    extended = [
        int(rope["original_max_position_embeddings"] * rope["factor"])
        for rope in list_rope_parameters(config.values)
        if rope["rope_type"] == "yarn"
    ]
    return max([config.max_position_embeddings, *extended])


def find_longrope_limit(config: Mapping[str, Any]) -> int | None:
    """Returns the longest sequence for LongRoPE's short factors, or None without LongRoPE."""
    for rope in list_rope_parameters(config):
        if rope["rope_type"] == "longrope":
            return rope["original_max_position_embeddings"]
    return None


def uses_long_rope_factors(config: Mapping[str, Any], max_positions: int) -> bool:
    return max_positions > (find_longrope_limit(config) or math.inf)


def yarn_mscale(parameters: ModelConfig, mscale: float) -> float:
    """Returns YaRN's factor for queries and keys, which grows with the context's extension."""
    return 1 + 0.1 * mscale * math.log(max(parameters.factor, 1))


def _longrope_scaling(
    frequencies: np.ndarray, parameters: ModelConfig, max_positions: int
) -> tuple[np.ndarray, float]:
    """Chooses the short or the long factors once, for all sequences.

    transformers chooses by each sequence's length, which would invalidate the KV that is cached.
    """
    original = parameters.original_max_position_embeddings
    short_factors = parameters.short_factor
    long_factors = parameters.long_factor
    amplitude = math.sqrt(1 + math.log(max(parameters.factor, 1), original))
    factors = long_factors if max_positions > original else short_factors
    return frequencies / factors, parameters.get("attention_factor", amplitude)


# A scaling returns how far each frequency is slowed, from 0 (not at all) to 1 (divided by
# `factor`), and the amplitude of the cosines and sines.


def _llama3_scaling(frequencies: np.ndarray, parameters: ModelConfig) -> tuple[Any, float]:
    turns = parameters.original_max_position_embeddings * frequencies / math.tau
    ramp = [parameters.low_freq_factor, parameters.high_freq_factor]
    return np.interp(turns, ramp, [1, 0]), 1.0


def _yarn_scaling(frequencies: np.ndarray, parameters: ModelConfig) -> tuple[Any, float]:
    num_pairs = len(frequencies)

    def find_correction_dim(turns: float) -> float:
        """Returns the index of the pair that makes this many turns over the original context."""
        inverse_frequency = parameters.original_max_position_embeddings / turns / math.tau
        return num_pairs * math.log(inverse_frequency, parameters.rope_theta)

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
        amplitude = yarn_mscale(parameters, mscale) / yarn_mscale(parameters, mscale_all_dim)
    else:
        amplitude = yarn_mscale(parameters, 1)
    return slowed_share, parameters.get("attention_factor") or amplitude


_SCALINGS: dict[str, Callable[[np.ndarray, ModelConfig], tuple[Any, float]]] = {
    "default": lambda frequencies, parameters: (0, 1.0),
    # Dynamic scaling changes nothing within `max_position_embeddings`, which is never exceeded.
    "dynamic": lambda frequencies, parameters: (0, 1.0),
    "linear": lambda frequencies, parameters: (1, 1.0),
    "proportional": lambda frequencies, parameters: (1, 1.0),
    "llama3": _llama3_scaling,
    "yarn": _yarn_scaling,
}
