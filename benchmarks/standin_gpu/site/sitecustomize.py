"""Installs the stand-in GPU as Python starts.

`standin_environment` puts this folder on PYTHONPATH.
"""

import sys

_COMMAND = " ".join(sys.orig_argv)
_IS_RAY_SERVICE = "/ray/" in _COMMAND and "default_worker.py" not in _COMMAND

# Ray's services and multiprocessing's resource tracker never use torch, which is slow to import.
if not _IS_RAY_SERVICE and "resource_tracker" not in _COMMAND:
    from benchmarks.standin_gpu.install import install

    install()
