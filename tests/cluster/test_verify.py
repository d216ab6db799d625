"""`baton verify`, in a process of its own."""

import re
import subprocess

import pytest

from tests.support.processes import BATON, baton, spawn

pytestmark = pytest.mark.slow


def test_it_passes_on_a_sound_machine_and_leaves_no_process(tiny_model, tmp_path):
    config = tmp_path / "cluster.yaml"
    config.write_text(f"model: {tiny_model}\ndevice: cpu\n")
    with spawn(
        [*BATON, "verify", "--config", str(config)], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stdout + stderr
        assert process.family() == []
    assert "Traceback" not in stderr
    assert re.search(
        r"Baton \S+, Python \S+, torch .*\nNODE.*\n127.0.0.1 .* context-0 generation-0\n", stdout
    )
    assert re.search(r"context-0 -> generation-0 +127.0.0.1 +1 +intact +\d\S* +equal\n", stdout)
    assert stdout.endswith("Every check passed.\n")


def test_a_wrong_file_exits_2_with_one_line(tmp_path):
    result = baton("verify", "--config", tmp_path / "missing.yaml")
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert "missing.yaml" in message
