"""Ports from Paddle to PyTorch, each with a planted mistake that `poros.diff` must locate."""
