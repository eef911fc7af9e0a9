"""Finds where two models' values part, by running their ATen graphs op by op in PyTorch.

`trace` unrolls a graph, `pairing` matches values, `links` finds where the models meet again after
a fault, `blame` walks back to the op, and `causes`, `weights` and `wiring` say what differs.
"""
