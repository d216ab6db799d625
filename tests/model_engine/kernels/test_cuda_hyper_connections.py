"""The Triton kernels for hyper-connections: run in the interpreter, and compiled for real GPUs."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from baton.errors import ConfigError
from benchmarks.gpu.compile_only import compile_only
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.runner.hyper_connection_self_check import require_correct_hyper_connections
from tests.support import hyper_connection_checks
from tests.support.compiled_checks import assert_well_compiled
from tests.support.interpreter import interpreter_process

pytestmark = pytest.mark.slow


def new_kernels(dtype):
    return CudaKernels(dtype, torch.device("cpu"), deterministic=True)


def run_self_check():
    layout = SimpleNamespace(spec=SimpleNamespace(config={"hc_mult": 2}, hidden_size=16))
    require_correct_hyper_connections(layout, new_kernels(torch.bfloat16))


def run_checks():
    for check in hyper_connection_checks.HYPER_CONNECTION_CHECKS:
        check(new_kernels(torch.float32), torch.float32)
    run_self_check()


def test_interpreted():
    with interpreter_process() as interpreter:
        interpreter.submit(run_checks).result()


def test_kernels_that_compute_nothing_are_refused_at_start(monkeypatch):
    monkeypatch.setattr("triton.JITFunction.run", lambda *arguments, **options: None)
    with compile_only(90), pytest.raises(ConfigError, match="disagree with PyTorch"):
        run_self_check()


@pytest.mark.parametrize(("capability", "hidden_size"), [(80, 4096), (90, 7168)])
def test_every_batch_shares_the_binaries(capability, hidden_size, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    with compile_only(capability) as compiled:
        for num_rows in 1, 16, 35:
            hyper_connection_checks.run_hyper_connections(
                new_kernels(torch.bfloat16), torch.bfloat16, (4, hidden_size), slice(num_rows)
            )
    binaries = {kernel.hash: kernel for kernel in compiled}.values()
    project, collapse, project_for_head, collapse_for_head, expand = binaries
    for kernel in project, project_for_head:
        assert_well_compiled(kernel, "mma.sync", streams=True)
    for kernel in collapse, collapse_for_head, expand:
        assert_well_compiled(kernel)
