"""The asyncio layer that front ends call: it joins inputs, dispatch and outputs."""
