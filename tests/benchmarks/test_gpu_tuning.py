"""The tuner and the kernel benchmark at tiny sizes, in Triton's interpreter, with made-up times."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from model_engine.kernels.cuda import attention_backend

pytest.importorskip("triton")

from benchmarks.gpu import kernels, tile_candidates, tune
from benchmarks.gpu.compile_only import compile_only
from benchmarks.gpu.kernel_cases import DTYPE, MatmulCase, MatmulShape
from benchmarks.gpu.tile_candidates import AttentionCandidate
from benchmarks.gpu.workloads import TINY, BatchWorkload
from model_engine.kernels.cuda import backend, tile_table
from model_engine.kernels.cuda.cublas import Cublas
from model_engine.kernels.cuda.tile_table import TileTable, read_table
from model_engine.kernels.cuda.tiles import AttentionProgram, AttentionTile, MatmulTile, RowRange
from tests.support.interpreter import interpreter_process

pytestmark = pytest.mark.slow


CPU = torch.device("cpu")
SIZE = replace(
    TINY,
    spec=replace(
        TINY.spec, vocab_size=32, intermediate_size=32, num_heads=2, num_kv_heads=1, head_dim=16
    ),
    lone_decode=BatchWorkload("one", 1, 3, 2),
    batched_decode=BatchWorkload("two", 2, 3, 2),
    prefill=BatchWorkload("prefill", 1, 8, 1),
    throughput=BatchWorkload("three", 3, 3, 2),
)
TWO_RANGES = replace(SIZE, prefill=BatchWorkload("prefill", 1, 20, 1))

SMALL = MatmulTile(16, 32, 128, 4, 3)
LARGE = MatmulTile(32, 32, 128, 4, 3)
OTHER_BITS = SMALL._replace(stages=4)
WRONG = SMALL._replace(stages=5)
# Each entry is the seconds at 16 rows and at 20.
MATMUL_SECONDS = {
    SMALL: (2, 9),
    LARGE: (3, 3),
    OTHER_BITS: (1.5, 9),
    WRONG: (1, 1),
    "library": (4, 2),
}


@pytest.fixture(scope="module")
def interpreter():
    with interpreter_process() as process:
        yield process


@contextmanager
def patched(*patches):
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def add_one_ulp(result):
    return (result.view(torch.int16) + 1).view(result.dtype)


def tune_matmul(storage, library_scale=1):
    multiply = backend.fixed_order_linear
    scaled_linear = Cublas.scaled_linear
    used = []

    def faulty_multiply(x, matrix, tile, residual):
        used.append(tile)
        result = multiply(x, matrix, tile, residual)
        return {OTHER_BITS: add_one_ulp(result), WRONG: 1.2 * result}.get(tile, result)

    def library(*arguments):
        used.append("library")
        return library_scale * scaled_linear(*arguments)

    def seconds(operation):
        rows = len(operation())
        return MATMUL_SECONDS[used[-1]][rows > 16]

    with patched(
        (tune, "_GPU", CPU),
        (tune, "device_seconds", seconds),
        (tile_candidates, "compile_matmuls", lambda *arguments: [WRONG, OTHER_BITS, SMALL, LARGE]),
        (backend, "fixed_order_linear", faulty_multiply),
        (Cublas, "scaled_linear", library),
    ):
        return tune.tune_matmul(
            MatmulShape("down", 32, 128, storage, has_residual=True), TWO_RANGES
        )


def test_a_faster_tile_is_refused_if_it_is_wrong_or_changes_a_bit(interpreter):
    table = interpreter.submit(tune_matmul, "bfloat16").result()
    assert table.matmul == {"bfloat16 32x128": [RowRange(16, SMALL), RowRange(None, LARGE)]}


@pytest.mark.parametrize(("library_scale", "version"), [(1, str(torch.__version__)), (2, None)])
def test_the_library_is_chosen_where_it_is_faster_and_right(interpreter, library_scale, version):
    table = interpreter.submit(tune_matmul, "fp8-channel", library_scale).result()
    assert table.matmul == {
        "bfloat16 32x128 fp8/channel": [RowRange(16, SMALL), RowRange(None, LARGE, version)]
    }


def tune_attention():
    """Tunes attention with made-up times, in which more stages are faster.

    The decode with 7 stages gives other bits, and the one with 9 has another number of keys.
    """
    attend = attention_backend.attend
    used = []
    candidates = [
        AttentionCandidate(decodes, 32 if stages == 9 else 16, AttentionProgram(16, 4, stages))
        for decodes, stages in [(False, 2), (False, 4), (True, 3), (True, 5), (True, 7), (True, 9)]
    ]

    def faulty_attend(qkv, query_heads, cache, attn_metadata, tile, *rest):
        used.append(tile.decode.stages)
        result = attend(qkv, query_heads, cache, attn_metadata, tile, *rest)
        return add_one_ulp(result) if tile.decode.stages == 7 else result

    def seconds(operation):
        operation()
        return 1 / used[-1]

    with patched(
        (tune, "_GPU", CPU),
        (tune, "device_seconds", seconds),
        (tile_candidates, "compile_attention", lambda *arguments: candidates),
        (attention_backend, "attend", faulty_attend),
    ):
        return tune.tune_attention(DTYPE, SIZE)


def test_with_determinism_a_decode_must_have_the_bits_of_the_prefill(interpreter):
    prefill = AttentionProgram(16, 4, 4)
    assert interpreter.submit(tune_attention).result().attention == {
        "bfloat16 kv=bfloat16 head=16 group=2 deterministic": AttentionTile(
            16, prefill, AttentionProgram(16, 4, 5)
        ),
        "bfloat16 kv=bfloat16 head=16 group=2": AttentionTile(
            16, prefill, AttentionProgram(16, 4, 7)
        ),
    }


def test_each_row_adds_to_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tile_table, "FOLDER", tmp_path / "package")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some Card")
    entries = {f"bfloat16 {outputs}x64": [RowRange(None, SMALL)] for outputs in (16, 32, 64)}
    values = [
        tune.run_row(partial(TileTable, {key: ranges}), tmp_path) for key, ranges in entries.items()
    ]
    assert values == [str(tmp_path / "package" / "some-card.json")] * 3
    assert (
        read_table(Path(values[0])) == read_table(tmp_path / "some-card.json") == TileTable(entries)
    )


def test_candidates_are_compiled_by_other_processes_into_the_binaries_that_a_launch_needs(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0})
    shape = MatmulShape("down", 32, 256, "fp8-block", has_residual=True)
    impossible = SMALL._replace(rows=24)
    with tile_candidates._compiler_pool():
        assert tile_candidates.compile_matmuls(shape, 90, [impossible, SMALL]) == [SMALL]
    tile_candidates._compiler_pool.cache_clear()
    binaries = set(tmp_path.glob("*/*.cubin"))
    with compile_only(90):
        case = MatmulCase(shape, 5, CPU)
        case.operation(case.kernels([RowRange(None, SMALL)]), 5)()
    assert set(tmp_path.glob("*/*.cubin")) == binaries
    assert len(binaries) == 2


def measure(measurement):
    with patched((kernels, "_GPU", CPU), (kernels, "device_seconds", lambda operation: 1e-6)):
        return [figure.unit for figure in measurement(SIZE)]


@pytest.mark.parametrize(
    ("measurement", "library", "count"),
    [
        (kernels.measure_attention, "PyTorch", 6),
        (partial(kernels.measure_matmuls, "bfloat16"), "cuBLAS", 20),
        (kernels.measure_headwise_kernels, "PyTorch", 12),
    ],
    ids=["attention", "matmuls", "headwise"],
)
def test_each_kernel_is_timed_beside_a_library_that_gives_the_same_result(
    interpreter, measurement, library, count
):
    assert (
        interpreter.submit(measure, measurement).result()
        == ["µs", f"times as fast as {library}"] * count
    )
