"""Evaluates a TensorRT network on the CPU. A test instrument, never a stand-in for a GPU."""

from poros_py.network.records import Layer
from poros_py.simulator.simulation import Simulation

__all__ = ["Layer", "Simulation"]
