"""Generates the table of families in docs/reference/models.md. `make model-table` runs it."""

import re

from model_engine.models.registry import FAMILIES, import_family
from tests.support.paths import ROOT

PAGE = ROOT / "docs/reference/models.md"
_HEADER = "| Models | `model_type` | `architectures` | File |\n|---|---|---|---|\n"


def with_current_table(page_text):
    """Returns the page with its table made anew from the registry."""
    rows = []
    for model_type, path in FAMILIES.items():
        family = import_family(model_type)
        architectures = ", ".join(f"`{name}`" for name in family.list_architectures())
        file = f"{path.partition('.')[0]}.py"
        link = f"[{file}](../../model_engine/models/{file})"
        rows.append(f"| {family.title} | `{model_type}` | {architectures} | {link} |\n")
    before, header, rest = page_text.partition(_HEADER)
    assert header, "the page has no table of families"
    return before + header + "".join(rows) + re.sub(r"\A(\|.*\n)*", "", rest)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
