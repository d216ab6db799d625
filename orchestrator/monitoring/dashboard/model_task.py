"""The service imports `model_task` from here. It is defined in `snapshot.py`."""

from orchestrator.monitoring.dashboard.snapshot import model_task as model_task
