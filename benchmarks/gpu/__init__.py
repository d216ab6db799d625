"""The GPU benchmark and the tile tuner. Weights are random, so no model is downloaded.

Read `report.py` first for `make bench-gpu`, and `tune.py` for `make tune-gpu`. Both are lists of
*rows*: named jobs that `rows.py` runs in child processes. A *contender* is one of the
configurations or libraries that a row compares.
"""
