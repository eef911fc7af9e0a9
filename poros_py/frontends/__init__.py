"""Turns a model of any supported kind into an ATen graph."""
