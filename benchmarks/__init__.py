"""Benchmarks, not timed tests. Run them from the checkout, as `python -m benchmarks.speed`."""
