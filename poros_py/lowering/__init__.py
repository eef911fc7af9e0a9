"""Passes from graph to graph: what converts, in which precision, and in which engine."""
