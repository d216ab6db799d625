"""A search for a class's name finds one definition."""

import ast
import tomllib
from collections import defaultdict

from tests.support.paths import ROOT


def test_no_two_public_classes_share_a_name():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["mypy"]["packages"]
    paths_by_name = defaultdict(list)
    for package in packages:
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    paths_by_name[node.name].append(str(path.relative_to(ROOT)))
    assert "Scheduler" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
