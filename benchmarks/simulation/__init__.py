"""The fault simulation: Baton's real decision code under a fake clock and seeded faults.

Each seed makes a random cluster (scenario.py), clients (clients.py) and faults (faults.py), and
runs them in orchestrator.simulator while checks/ watches. It needs neither torch nor Ray.

Read run.py first.
"""
