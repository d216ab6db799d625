"""A request's life in the orchestrator: admission, routing, the two phases, and recovery.

Read dispatcher.py first, then phase_coordinator.py, which takes a request from its context
(prefill) worker to its generation (decode) worker. The package handles token IDs only, and does
no I/O, so the simulator runs the same code. It reaches orchestrator.outputs through
output_sink.py, and orchestrator.monitoring through observer.py.
"""
