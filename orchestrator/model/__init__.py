"""Reads and checks the served model's files, and derives the workers' settings from them.

Start at check.py, which start-up calls, and then read files.py. No weights are loaded here.
"""
