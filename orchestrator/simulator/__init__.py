"""A discrete-event simulator of a cluster: the real dispatcher and worker loop on a fake clock.

It stands in for threads, sockets, KV transports, devices and the supervisor. It knows nothing of
workloads, of when faults come, or of what is checked. Its users supply those: `baton plan`
(orchestrator.cli.plan.replay) and the fault simulation (benchmarks.simulation).

Read cluster.py first.
"""
