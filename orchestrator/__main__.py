"""Runs the `baton` command as `python -m orchestrator`."""

import sys

from orchestrator.cli.main import main

sys.exit(main())
