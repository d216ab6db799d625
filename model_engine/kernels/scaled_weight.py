"""ScaledWeight, an 8-bit weight with its scales, and the functions that quantise to 8 bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
QUANT_MAX = {FP8: 448.0, torch.int8: 127.0}
GROUP_STEP = 16  # the kernels change scales only after a multiple of this many inputs


class ScaledWeight(NamedTuple):
    """A quantised matrix. Each output has a scale for every `group` inputs.

    The last group may be shorter.
    """

    numbers: Tensor  # int8 or FP8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    group: int

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape

    def dequantize(self) -> Tensor:
        """Returns the dequantised weight, in float32."""
        scales = self.scales.repeat_interleave(self.group, -1)[..., : self.shape[-1]]
        return self.numbers.float() * scales

    def rows(self, rows: range | Tensor) -> "ScaledWeight":
        """Returns these rows (outputs), with their scales."""
        index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        return ScaledWeight(
            self.numbers.view(torch.int8)[index].view(self.numbers.dtype),
            self.scales[index],
            self.group,
        )

    def columns(self, columns: range) -> "ScaledWeight":
        """Returns these columns (inputs), with their scales.

        If the cut falls inside a group, the groups get smaller and repeat their scales.
        """
        start = columns.start
        stop = columns.stop
        group = group_after_cut(self.group, columns)
        scales = self.scales[:, torch.arange(start, stop, group) // self.group]
        return ScaledWeight(self.numbers[:, start:stop].contiguous(), scales, group)


Weight = Tensor | ScaledWeight


def group_after_cut(group: int, columns: range) -> int:
    """Returns how many inputs share a scale in these columns of a weight in which `group` do."""
    is_one_group = columns.start // group == (columns.stop - 1) // group
    return group if is_one_group else math.gcd(group, columns.start)


def quantize(weight: Tensor, dtype: torch.dtype, group: int) -> ScaledWeight:
    """Quantises by rounding to nearest, scaling each group's largest magnitude to the dtype's."""
    inputs = weight.shape[1]
    groups = functional.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(-1).clamp_(min=1e-30) / QUANT_MAX[dtype]
    numbers = (groups / scales[..., None]).flatten(1)[:, :inputs]
    if not dtype.is_floating_point:
        numbers.round_()
    return ScaledWeight(numbers.to(dtype), scales, group)


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenates weights along their outputs. They must all be quantised alike, or none."""
    scaled = [weight for weight in weights if isinstance(weight, ScaledWeight)]
    if not scaled:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    numbers, scales, groups = zip(*scaled, strict=True)
    return ScaledWeight(torch.cat(numbers), torch.cat(scales), groups[0])


def saturating_cast(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to `dtype`. FP8 has no infinity, so values beyond its range are clamped."""
    return (numbers.clamp(-QUANT_MAX[FP8], QUANT_MAX[FP8]) if dtype == FP8 else numbers).to(dtype)
