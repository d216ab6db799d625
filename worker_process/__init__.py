"""A worker's processes: its engine, its context and generation roles, and its ends of the KV links.

Read worker.py first: it builds a worker at start-up. loop.py has the threads that then run it,
core.py its decisions, and ranks/ the processes of a sharded worker. Nothing here knows of Ray:
orchestrator/supervision/actor.py wraps a rank in an actor.
"""
