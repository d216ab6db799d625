"""The `baton` command builds its parser without the libraries that are slow to import."""

import subprocess
import sys

SLOW_IMPORTS = {"fsspec", "huggingface_hub", "numpy", "ray", "torch", "tqdm"}


def test_building_the_parser_imports_no_slow_library():
    script = "import sys, orchestrator.cli.main as main; main.new_parser(''); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "orchestrator.cli.plan.command" in imported
    assert set(imported) & SLOW_IMPORTS == set()
