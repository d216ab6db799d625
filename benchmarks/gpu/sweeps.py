"""Times candidate tiles, and picks the fastest that give a row the same bits in every batch.

No candidate is taken on trust, a default included. Each must agree with PyTorch, and with determinism the
tiles that are used together must agree with each other in every bit.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.kernel_cases import DTYPE, AttentionCase, ProductCase, is_near
from benchmarks.gpu.tile_candidates import AttentionCandidate
from model_engine.kernels.cuda.attention_metadata import SEGMENT_KEYS
from model_engine.kernels.cuda.tiles import AttentionTile, MatmulTile, RowRange
from model_engine.kernels.reference import ReferenceKernels

Timer = Callable[[Callable[[], object]], float]  # the seconds that an operation takes

_COMPARED_ROWS = 272  # more than any tile has
# of the time. Each further one is compiled or loaded as a worker starts.
_WORTH_ANOTHER_KERNEL = 0.97


class AttentionCases(NamedTuple):
    compared: AttentionCase  # one sequence, with several segments
    prefill: AttentionCase
    decodes: Sequence[AttentionCase]


def sweep_matmul(
    case: ProductCase, candidates: Sequence[MatmulTile], row_counts: Sequence[int], timer: Timer
) -> list[RowRange]:
    """Chooses a product's tile for each range of rows.

    Each row count ends a range, but the last range has no end. All but the last are powers of two.
    """
    families = _tiles_by_bits(case, candidates, slice(min(_COMPARED_ROWS, row_counts[-1])))
    print(f"{sum(map(len, families))} tiles are right, and give {len(families)} different results")
    seconds = {
        (rows, tile): timer(case.operation(case.kernels([RowRange(None, tile)]), rows))
        for rows in row_counts
        for family in families
        for tile in _suited(family, rows)
    }

    def fastest(tiles: Sequence[MatmulTile], rows: int) -> MatmulTile:
        return min(
            (tile for tile in tiles if (rows, tile) in seconds),
            key=lambda tile: seconds[rows, tile],
        )

    def slowness(family: Sequence[MatmulTile]) -> float:
        return sum(
            seconds[rows, fastest(family, rows)] / seconds[rows, fastest(candidates, rows)]
            for rows in row_counts
        )

    family = min(families, key=slowness)
    library_seconds = _time_fp8_library(case, row_counts, timer) if case.product.group else {}
    ranges: list[RowRange] = []
    for rows in row_counts:
        tile = fastest(family, rows)
        if ranges and seconds[rows, tile] > _WORTH_ANOTHER_KERNEL * seconds.get(
            (rows, ranges[-1].tile), torch.inf
        ):
            tile = ranges[-1].tile
        library = library_seconds.get(rows, torch.inf)
        is_library_faster = library < _WORTH_ANOTHER_KERNEL * seconds[rows, tile]
        beside = f", torch._scaled_mm {1e6 * library:.1f} µs" if library_seconds else ""
        print(f"{rows} rows: {1e6 * seconds[rows, tile]:.1f} µs{beside}, {tile}")
        max_rows = None if rows == row_counts[-1] else rows
        ranges.append(
            RowRange(max_rows, tile, str(torch.__version__) if is_library_faster else None)
        )
    _require_batch_invariance(case, ranges, row_counts)
    return _merge_equal_neighbours(ranges)


def _merge_equal_neighbours(ranges: list[RowRange]) -> list[RowRange]:
    """Drops each range that differs from the next only in its `max_rows`."""
    kept = [
        each for each, after in pairwise(ranges) if each._replace(max_rows=after.max_rows) != after
    ]
    return [*kept, ranges[-1]]


def _suited(tiles: Sequence[MatmulTile], rows: int) -> Sequence[MatmulTile]:
    """The tiles that are neither far smaller than the batch nor larger, if there are any."""
    return [tile for tile in tiles if min(rows // 4, 64) <= tile.rows <= max(rows, 64)] or tiles


def _tiles_by_bits(
    case: ProductCase, candidates: Sequence[MatmulTile], rows: slice
) -> list[list[MatmulTile]]:
    """The candidates that are right, in families whose results are identical."""
    expected = case.expected(rows)
    families: list[tuple[Tensor, list[MatmulTile]]] = []
    for tile in candidates:
        try:
            actual = case.compute(case.kernels([RowRange(None, tile)]), rows)
        except OutOfResources:
            continue
        if not is_near(actual, expected, in_fp8=bool(case.product.group)):
            print(f"{tile} disagrees with PyTorch")
        elif family := next(
            (tiles for result, tiles in families if torch.equal(result, actual)), None
        ):
            family.append(tile)
        else:
            families.append((actual, [tile]))
    if not families:
        raise RuntimeError("no tile agrees with PyTorch")
    return [tiles for _, tiles in families]


def _time_fp8_library(
    case: ProductCase, row_counts: Sequence[int], timer: Timer
) -> dict[int, float]:
    """The seconds of `torch._scaled_mm`, by row count. Empty unless it is right at every row count."""
    library = case.library()
    try:
        for rows in map(slice, row_counts):
            if not is_near(case.compute(library, rows), case.expected(rows), in_fp8=True):
                print(f"torch._scaled_mm disagrees with float32 at {rows.stop} rows")
                return {}
    except (RuntimeError, ValueError) as error:
        print(f"torch._scaled_mm does not take this product: {error}")
        return {}
    return {rows: timer(case.operation(library, rows)) for rows in row_counts}


def _require_batch_invariance(
    case: ProductCase, ranges: list[RowRange], row_counts: Sequence[int]
) -> None:
    """Checks that the back end gives a row the same bits in each batch, and at another place in its tile."""
    kernels = case.kernels(ranges)
    together = case.compute(kernels, slice(row_counts[-1]))
    for rows in [1, *row_counts[:-1]]:
        part = slice(3, min(3 + rows, len(together)))
        if not torch.equal(case.compute(kernels, part), together[part]):
            raise RuntimeError(f"the chosen tiles give other bits in a batch of {rows}")


def sweep_attention(
    cases: AttentionCases, candidates: Sequence[AttentionCandidate], timer: Timer
) -> dict[str, AttentionTile]:
    """The table's entries, with determinism and without.

    Each is the pair whose prefill and decodes take the least time, relative to the fastest
    of their kinds.
    """
    results = _attention_results(cases.compared, candidates)
    prefills = [each for each in results if not each.decodes]
    pairs = [
        (prefill, each)
        for prefill in prefills
        for each in results
        if each.decodes and each.keys == prefill.keys
    ]
    exact_pairs = [
        (prefill, decode)
        for prefill, decode in pairs
        if torch.equal(results[prefill], results[decode])
    ]
    if not exact_pairs:
        raise RuntimeError("no decode program gives the bits of a prefill program")

    slowness = dict.fromkeys(results, 0.0)
    for decodes, case in [(False, cases.prefill), *((True, each) for each in cases.decodes)]:
        spans = case.whole_step(decodes)
        seconds = {
            each: timer(case.operation(case.kernels(each.tile), spans))
            for each in results
            if each.decodes == decodes
        }
        print(f"{len(spans)} {'decodes' if decodes else 'prefill'} at {case.length} tokens:")
        for each in sorted(seconds, key=seconds.__getitem__):
            slowness[each] += seconds[each] / min(seconds.values())
            remark = (
                "" if any(each in pair for pair in exact_pairs) else ", whose bits no partner has"
            )
            print(f"  {1e6 * seconds[each]:.1f} µs, {each.keys} keys, {each.program}{remark}")
    entries = {}
    for deterministic, allowed in (True, exact_pairs), (False, pairs):
        prefill, decode = min(allowed, key=lambda pair: slowness[pair[0]] + slowness[pair[1]])
        entries[cases.prefill.key(deterministic)] = AttentionTile(
            prefill.keys, prefill.program, decode.program
        )
    return entries


def _attention_results(
    case: AttentionCase, candidates: Sequence[AttentionCandidate]
) -> dict[AttentionCandidate, Tensor]:
    """The attention of the sequence's last rows, for each candidate that is right and does not depend on the chunks."""
    first = max(case.length - SEGMENT_KEYS, case.length // 2)
    chunk = [case.span(first, case.length)]
    recut = [case.span(first, first + 3), case.span(first + 3, case.length)]
    one_by_one = [case.span(position, position + 1) for position in range(first, case.length)]
    expected = case.operation(ReferenceKernels(DTYPE, case.device), chunk)()
    results = {}
    for candidate in candidates:
        kernels = case.kernels(candidate.tile)
        try:
            actual = case.operation(kernels, one_by_one if candidate.decodes else chunk)()
        except OutOfResources:
            continue
        if not is_near(actual, expected):
            print(f"{candidate} disagrees with PyTorch")
        elif not candidate.decodes and not torch.equal(case.operation(kernels, recut)(), actual):
            print(f"{candidate} depends on the chunks")
        else:
            results[candidate] = actual
    return results
