"""The tuning of the garbage collector is undone when the last cluster ends."""

import gc
import subprocess
import sys
from contextlib import ExitStack

from orchestrator.utils.gc_tuning import reduce_gc_pauses


def end_in_the_order_of_starting():
    own = gc.get_threshold()
    first = ExitStack()
    second = ExitStack()
    first.enter_context(reduce_gc_pauses())
    second.enter_context(reduce_gc_pauses())
    first.close()
    assert gc.get_threshold() != own
    assert gc.get_freeze_count() > 0
    second.close()
    assert (gc.get_threshold(), gc.get_freeze_count()) == (own, 0)


def test_the_collector_is_restored_by_the_last_of_overlapping_clusters():
    # It runs in a process of its own, because this one may be running a shared cluster.
    code = f"import runpy; runpy.run_path({__file__!r})['end_in_the_order_of_starting']()"
    subprocess.run([sys.executable, "-c", code], check=True)
