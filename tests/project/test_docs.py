"""The manual's links lead somewhere, and its table of features has only names that exist."""

import re
from dataclasses import is_dataclass
from typing import get_args, get_type_hints

import pytest

import baton
from baton.config import SectionConfig
from baton.v1 import baton_pb2
from orchestrator.frontends.openai.embeddings import EmbeddingRequest
from orchestrator.frontends.openai.requests import ChatCompletionRequest, CompletionRequest
from tests.support import model_table
from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
ROWS = [
    [cell.strip() for cell in line.split("|")[2:-1]]
    for line in (ROOT / "docs/reference/features.md").read_text().splitlines()
    if line.startswith("| ") and "`" in line
]


def names_in(cell):
    """Yields each name's dotted path. A name that begins with a dot is a sibling of the last."""
    path = []
    for name in re.findall(r"`([^`]+)`", cell):
        path = [*path[:-1], name[1:]] if name.startswith(".") else name.split(".")
        yield path


def has_field(kind, path):
    if not path:
        return True
    if not is_dataclass(kind):
        return any(has_field(member, path) for member in get_args(kind))
    hints = get_type_hints(kind)
    return path[0] in hints and has_field(hints[path[0]], path[1:])


def exists_in_python(path):
    if path[0].endswith("()"):
        return hasattr(baton.Client, path[0][:-2])
    if path[0][0].isupper():
        return has_field(getattr(baton, path[0]), path[1:])
    return has_field(baton.Request, path)


def exists_in_grpc(path):
    if path[0].endswith("()"):
        return path[0][:-2] in baton_pb2.DESCRIPTOR.services_by_name["Baton"].methods_by_name
    name, *path = path if path[0][0].isupper() else ["Request", *path]
    message = baton_pb2.DESCRIPTOR.message_types_by_name[name]
    for part in path:
        if part not in message.fields_by_name:
            return False
        message = message.fields_by_name[part].message_type
    return True


def exists_in_http(path):
    routes = "".join(
        (ROOT / f"orchestrator/frontends/{name}.py").read_text()
        for name in ("http/server", "openai/serving")
    )
    if path[0][0] == "/":
        return f'"{path[0]}"' in routes
    bodies = ChatCompletionRequest, CompletionRequest, EmbeddingRequest
    return any(path[0] in body.__struct_fields__ for body in bodies)


def exists_in_yaml(path):
    return has_field(baton.ClusterConfig, path) or has_field(SectionConfig, path)


def test_the_table_of_features_has_real_names():
    checks = []
    for row in ROWS:
        cells = [row[0] if cell == "The same" else cell for cell in row]
        if len(row) == 1:
            columns = [exists_in_yaml]
        else:
            columns = [exists_in_python, exists_in_grpc, exists_in_http]
        checks += zip(columns, cells, strict=True)
    assert len(checks) > 100
    assert [
        (exists.__name__, path)
        for exists, cell in checks
        for path in names_in(cell)
        if not exists(path)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, file


def test_the_table_of_models_is_the_registrys():
    page = model_table.PAGE.read_text(encoding="utf-8")
    assert page == model_table.with_current_table(page), "run make model-table"
