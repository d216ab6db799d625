"""`baton plan`: which layout serves a workload best."""
