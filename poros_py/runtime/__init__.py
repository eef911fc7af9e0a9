"""Runs a compiled model: its engines, on the GPU or simulated, and the ops between them."""
