"""The cache of compiled CPU kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import model_engine
from model_engine.kernels.cpu import team

COUNT_HITS = """
from model_engine.kernels.cpu import team
print(team.__file__, team._compiled_work().cache_hits)
"""


def test_a_copy_of_the_source_in_another_folder_compiles_nothing(tmp_path):
    team._compiled_work()
    shutil.copytree(Path(model_engine.__file__).parent, tmp_path / "model_engine")
    result = subprocess.run([sys.executable, "-c", COUNT_HITS], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == [str(tmp_path / "model_engine/kernels/cpu/team.py"), "1"], result.stderr
