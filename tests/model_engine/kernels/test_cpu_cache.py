"""The disk cache of compiled CPU kernels."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import model_engine
from model_engine.kernels.cpu import thread_pool

pytestmark = pytest.mark.slow


COUNT_HITS = """
from model_engine.kernels.cpu import thread_pool
print(thread_pool.__file__, thread_pool._compile_run_thread().cache_hits)
"""


def test_a_copy_of_the_source_in_another_folder_compiles_nothing(tmp_path):
    thread_pool._compile_run_thread()
    shutil.copytree(Path(model_engine.__file__).parent, tmp_path / "model_engine")
    result = subprocess.run(
        [sys.executable, "-c", COUNT_HITS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() == [
        str(tmp_path / "model_engine/kernels/cpu/thread_pool.py"),
        "1",
    ], result.stderr


def test_another_modules_cached_function_is_compiled_again_when_it_changes(tmp_path):
    def result_of(factor):
        path = tmp_path / "plugin.py"
        path.write_text(
            f"import numba\n@numba.njit(cache=True)\ndef scale(x):\n    return x * {factor}\n"
        )
        return runpy.run_path(str(path), run_name=__name__)["scale"](2.0)

    assert (result_of(1.5), result_of(2.25)) == (3, 4.5)
