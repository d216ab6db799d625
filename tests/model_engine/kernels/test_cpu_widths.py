"""Each vector unit's tile shapes: run on this machine, and cross-compiled for their own CPU."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from llvmlite import binding

from baton.errors import ConfigError
from model_engine.kernels.cpu import machine
from model_engine.kernels.cpu.machine import (
    AMX,
    AVX2,
    AVX512,
    AVX512_BF16,
    LANES,
    NEON,
    VECTOR_UNITS,
)
from tests.support import tile_probe
from tests.support.kernel_checks import assert_same_bits
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


class Target(NamedTuple):
    """A CPU to compile for, and what to look for in its assembly."""

    triple: str
    cpu: str
    registers: int
    fma: str  # a regex for an FMA on whole registers
    vector_on_stack: str  # a regex for a spill


X86_VECTOR_ON_STACK = r"\(%rsp\).*mm\d|mm\d.*\(%rsp\)"
TARGETS = {
    "avx2": Target("x86_64-linux-gnu", "haswell", 16, r"vfmadd\d+ps\s.*%ymm", X86_VECTOR_ON_STACK),
    "avx512": Target(
        "x86_64-linux-gnu", "skylake-avx512", 32, r"vfmadd\d+ps\s.*%zmm", X86_VECTOR_ON_STACK
    ),
    "neon": Target("aarch64-linux-gnu", "neoverse-n1", 32, r"fmla\s+v\d+\.4s", r"\bq\d+, \[sp"),
}


@pytest.fixture(scope="module", params=TARGETS)
def probe(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiles") / "probe.pt"
    subprocess.run(
        [sys.executable, "-m", tile_probe.__name__, path],
        env=os.environ | {"BATON_CPU_TILES": request.param},
        cwd=ROOT,
        check=True,
    )
    saved = torch.load(path)
    assert saved["unit"] == request.param
    return saved


def assembly(code, target):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target_machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, opt=3
    )
    module = binding.parse_assembly(code)
    module.triple = target.triple
    module.data_layout = str(target_machine.target_data)
    return target_machine.emit_assembly(module)


def test_tiles_change_no_bit(probe):
    assert_same_bits(probe["results"], tile_probe.results(), probe["unit"])


def test_the_tallest_tile_fills_its_registers_and_never_spills(probe):
    unit = VECTOR_UNITS[probe["unit"]]
    target = TARGETS[probe["unit"]]
    blocks = re.split(r"\n\.LBB\w+:", assembly(probe["code"], target))
    shape = unit.tile_shapes[0]
    num_accumulators = shape.rows * shape.panels * LANES // unit.lanes
    assert num_accumulators == target.registers * 3 // 4
    tallest = max(blocks, key=lambda block: len(re.findall(target.fma, block)))
    # LLVM may move a few FMAs to the next basic block.
    assert round(len(re.findall(target.fma, tallest)) / LANES) == num_accumulators
    assert not re.search(target.vector_on_stack, tallest)


def test_the_unit_follows_the_machine():
    ice_lake = {"avx2", "avx512f", "avx512vnni"}
    zen_4 = ice_lake | {"avx512bf16"}
    assert machine.default_vector_unit("x86_64", {"avx2"}) == AVX2
    assert machine.default_vector_unit("x86_64", ice_lake) == AVX512
    assert machine.default_vector_unit("x86_64", zen_4) == AVX512_BF16
    assert machine.default_vector_unit("x86_64", zen_4 | {"amx-tile", "amx-bf16"}) == AMX
    assert machine.default_vector_unit("x86_64", zen_4 | {"amx-bf16"}) == AVX512_BF16
    assert machine.default_vector_unit("aarch64", set()) == NEON
    assert machine.default_vector_unit("arm64", set()) == NEON


def test_an_unknown_unit_is_refused(monkeypatch):
    monkeypatch.setenv("BATON_CPU_TILES", "mmx")
    with pytest.raises(ConfigError, match="one of avx2, avx512, avx512_bf16, amx, neon"):
        machine.select_vector_unit(set())
