"""The dashboard's static page. Its data comes from `orchestrator.monitoring.dashboard`."""
