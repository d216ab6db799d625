"""The sdist, and the wheel built from it. Nothing is downloaded: the build uses this environment's setuptools."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
    "root_packages"
]
FOLDERS = [*PACKAGES, "benchmarks", "cluster_configs", "docs", "proto", "tests"]
FILES = [
    "Makefile",
    "MANIFEST.in",
    "README.md",
    "pyproject.toml",
    *(each.name for each in ROOT.glob("constraints*")),
]


def files_in(folders):
    found = (
        path.relative_to(ROOT)
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.is_file()
    )
    return {
        str(path)
        for path in found
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


def run(*command, cwd, **variables):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, source, into):
    run(
        sys.executable,
        "-c",
        f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})",
        cwd=source,
    )
    [built] = into.iterdir()
    return built


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    """Built in a copy, because setuptools adds whatever an earlier build listed in the checkout's egg-info."""
    source = tmp_path_factory.mktemp("source")
    unpacked = tmp_path_factory.mktemp("unpacked")
    for name in [*files_in(FOLDERS), *FILES]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    with tarfile.open(build("sdist", source, tmp_path_factory.mktemp("sdist"))) as sdist:
        sdist.extractall(unpacked, filter="data")
    [folder] = unpacked.iterdir()
    return folder


@pytest.fixture(scope="module")
def wheel(unpacked_sdist, tmp_path_factory):
    return build("wheel", unpacked_sdist, tmp_path_factory.mktemp("wheel"))


def test_the_sdist_has_all_that_the_makefile_and_the_tests_need(unpacked_sdist):
    assert [
        name for name in [*files_in(FOLDERS), *FILES] if not (unpacked_sdist / name).is_file()
    ] == []


def test_the_wheel_has_every_module_and_data_file_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files_in(
            PACKAGES
        )


def test_the_wheel_installs_a_command_that_runs_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-compile",
        "-t",
        site,
        wheel,
        cwd=tmp_path,
    )
    version = wheel.name.split("-")[1]
    assert (
        run(site / "bin" / "baton", "--version", cwd=tmp_path, PYTHONPATH=str(site))
        == f"baton {version}\n"
    )
    modules = [*PACKAGES, "baton.client", "orchestrator.cluster", "orchestrator.cli.batch.command"]
    script = "import importlib, sys; print(*(importlib.import_module(name).__file__ for name in sys.argv[1:]), sep='\\n')"
    places = run(
        sys.executable, "-c", script, *modules, cwd=tmp_path, PYTHONPATH=str(site)
    ).splitlines()
    assert [Path(place).is_relative_to(site) for place in places] == [True] * len(modules)
