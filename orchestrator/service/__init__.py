"""The asyncio layer that front ends call. It joins inputs, dispatch, outputs and monitoring.

Read service.py first. builder.py puts a Service together.
"""
