"""Traces a function of PyTorch calls into ATen graphs, each with the guards that it holds under."""
