"""Lowers a captured graph, builds its engines, and lays out the steps that run them."""
