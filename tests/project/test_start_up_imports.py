"""Slow imports do not delay a starting cluster. Each check runs in a fresh process."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "too_early"),
    [
        # A wrong port or path is refused before any of these three is imported.
        ("orchestrator.cluster", ["torch", "transformers", "ray"]),
        # A model is read before Ray is given its environment. Only a model with a vision encoder
        # needs the other two modules.
        (
            "orchestrator.model.check",
            ["ray", "transformers.image_processing_utils", "transformers.modeling_utils"],
        ),
    ],
)
@pytest.mark.slow
def test_a_module_imports_nothing_slow_before_it_is_needed(module, too_early):
    script = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert module in imported
    assert set(imported) & set(too_early) == set()
