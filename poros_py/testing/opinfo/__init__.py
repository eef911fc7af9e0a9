"""PyTorch's OpInfo database as a suite. `python -m poros_py.testing.opinfo` runs it."""
