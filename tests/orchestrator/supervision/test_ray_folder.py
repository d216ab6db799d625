"""Which folders a start of a private Ray removes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.supervision.ray_folder import ray_folder
from tests.support.paths import ROOT

OWNER = """
import pathlib, sys
from orchestrator.supervision.ray_folder import ray_folder
with ray_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "r" / "logs").mkdir(parents=True)
    (folder / "r" / "logs" / "raylet.out").write_text("a line")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def owner(tmp_path):
    """Another process, which has a folder."""
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        process.folder = Path(process.stdout.readline().strip())
        yield process


def start_and_stop(parent):
    with ray_folder(parent):
        pass


def test_a_folder_stays_while_its_owner_lives_and_goes_at_the_first_start_after_a_kill(
    owner, tmp_path
):
    start_and_stop(tmp_path)
    assert (owner.folder / "r/logs/raylet.out").exists()
    owner.kill()
    owner.wait()
    assert list(tmp_path.iterdir()) == [owner.folder]
    with ray_folder(tmp_path) as own:
        start_and_stop(tmp_path)
        assert list(tmp_path.iterdir()) == [own]
    assert list(tmp_path.iterdir()) == []


def test_another_users_folder_a_link_and_a_folder_with_a_like_name_stay(
    owner, tmp_path, monkeypatch
):
    owner.kill()
    owner.wait()
    with monkeypatch.context() as as_another_user:
        as_another_user.setattr(os, "geteuid", lambda: os.getuid() + 1)
        start_and_stop(tmp_path)
    kept = owner.folder.rename(tmp_path / "kept")
    (tmp_path / "baton-link").symlink_to(kept)
    (tmp_path / "baton-notes").mkdir()
    (tmp_path / "baton-file").touch()
    start_and_stop(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "kept",
        "baton-link",
        "baton-notes",
        "baton-file",
    }
    assert (kept / "r/logs/raylet.out").exists()
