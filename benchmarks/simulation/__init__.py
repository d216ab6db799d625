"""Baton's real decision code under a fake clock and seeded faults. Needs neither torch nor Ray."""
