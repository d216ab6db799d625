"""The sdists of baton-serve and baton-client, and the wheels that are built from them.

Nothing is downloaded: the builds use this environment's setuptools.
"""

import ast
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import baton
from baton.version import VERSION
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PYPROJECT["tool"]["importlinter"]["root_packages"]
FOLDERS = [*PACKAGES, "benchmarks", "cluster_configs", "docs", "proto", "tests"]
FILES = [
    "Makefile",
    "MANIFEST.in",
    "CONTRIBUTING.md",
    "README.md",
    "client/README.md",
    "client/pyproject.toml",
    "pyproject.toml",
    *(path.name for path in ROOT.glob("constraints*")),
]
CLIENT_PACKAGE = "client/baton"
DISTRIBUTIONS_BY_MODULE = {
    "google": "protobuf",
    "grpc": "grpcio",
    "msgspec": "msgspec",
    "yaml": "pyyaml",
}


def files_in(folders):
    paths = (
        path.relative_to(ROOT)
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.is_file()
    )
    return {
        str(path)
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


def files_in_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def read_metadata(wheel):
    [distribution] = metadata.distributions(path=[str(wheel)])
    return distribution


def run(*command, cwd, **variables):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, source, into):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})"
    run(sys.executable, "-c", script, cwd=source)
    [archive] = into.iterdir()
    return archive


def build_and_unpack_sdist(source, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", source, tmp_path_factory.mktemp("sdist"))) as sdist:
        sdist.extractall(unpacked, filter="data")
    [folder] = unpacked.iterdir()
    return folder


def link_dependencies(distribution, site):
    """Links into `site` the installed packages that `distribution` needs, and those they need."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        dependency = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(dependency.locate_file(name))
        link_dependencies(dependency, site)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, because setuptools adds whatever an earlier build listed in the real egg-info."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in [*files_in(FOLDERS), *FILES]:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    # It is a link in git, but a folder in an unpacked sdist and in a Ray job's upload.
    if (ROOT / CLIENT_PACKAGE).is_symlink():
        (copy / CLIENT_PACKAGE).symlink_to((ROOT / CLIENT_PACKAGE).readlink())
    else:
        shutil.copytree(ROOT / CLIENT_PACKAGE, copy / CLIENT_PACKAGE)
    return copy


@pytest.fixture(scope="module")
def unpacked_sdist(checkout, tmp_path_factory):
    return build_and_unpack_sdist(checkout, tmp_path_factory)


@pytest.fixture(scope="module")
def wheel(unpacked_sdist, tmp_path_factory):
    return build("wheel", unpacked_sdist, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def client_wheel(checkout, tmp_path_factory):
    sdist = build_and_unpack_sdist(checkout / "client", tmp_path_factory)
    return build("wheel", sdist, tmp_path_factory.mktemp("wheel"))


def test_the_sdist_has_all_that_the_makefile_and_the_tests_need(unpacked_sdist):
    needed = [*files_in([*FOLDERS, CLIENT_PACKAGE]), *FILES]
    assert [name for name in needed if not (unpacked_sdist / name).is_file()] == []


def test_the_wheel_has_every_module_and_data_file_and_nothing_else(wheel):
    assert files_in_wheel(wheel) == files_in(PACKAGES)


def test_the_wheel_installs_a_command_that_runs_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    pip_install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    run(sys.executable, *pip_install, "-t", site, wheel, cwd=tmp_path)
    version = wheel.name.split("-")[1]
    printed = run(site / "bin" / "baton", "--version", cwd=tmp_path, PYTHONPATH=str(site))
    assert printed == f"baton {version}\n"

    modules = [*PACKAGES, "baton.client", "orchestrator.cluster", "orchestrator.cli.batch.command"]
    script = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]: print(importlib.import_module(name).__file__)"
    )
    printed = run(sys.executable, "-c", script, *modules, cwd=tmp_path, PYTHONPATH=str(site))
    is_installed = [Path(path).is_relative_to(site) for path in printed.splitlines()]
    assert is_installed == [True] * len(modules)


def test_the_client_wheel_has_the_baton_package_and_nothing_else(client_wheel):
    assert files_in_wheel(client_wheel) == files_in(["baton"])
    client = read_metadata(client_wheel)
    assert (client.name, client.version) == ("baton-client", VERSION)
    assert not client.entry_points


def test_the_client_requires_exactly_what_baton_imports(client_wheel):
    modules = set()
    for path in (ROOT / "baton").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    packages -= {"baton", *sys.stdlib_module_names}
    imported = {DISTRIBUTIONS_BY_MODULE.get(package, package) for package in packages}
    assert {Requirement(line).name for line in read_metadata(client_wheel).requires} == imported


def test_the_client_has_the_servers_version_bounds(client_wheel):
    client = read_metadata(client_wheel)
    server = PYPROJECT["project"]
    assert set(map(Requirement, client.requires)) <= set(map(Requirement, server["dependencies"]))
    assert client.metadata["Requires-Python"] == server["requires-python"]


def test_the_client_works_with_only_its_declared_dependencies(client_wheel, tmp_path):
    with zipfile.ZipFile(client_wheel) as archive:
        archive.extractall(tmp_path)
    link_dependencies(read_metadata(client_wheel), tmp_path)
    script = (
        "from baton import *\n"
        "load_config()\n"
        "print(*(name for name in dir() if not name.startswith('_')))"
    )
    # -S hides site-packages and -E ignores PYTHONPATH, which leaves the standard library and cwd.
    printed = run(sys.executable, "-S", "-E", "-c", script, cwd=tmp_path)
    assert sorted(printed.split()) == sorted(baton.__all__)
