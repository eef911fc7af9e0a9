"""Each contender, as its own documentation has a user call it."""

import logging
from typing import NamedTuple

import torch


class Ranged(NamedTuple):
    """Example inputs, and the name and the largest size of each axis that varies from 1."""

    examples: tuple[torch.Tensor, ...]
    axes: dict[int, tuple[str, int]]

    def limits(self, example):
        low = [1 if axis in self.axes else size for axis, size in enumerate(example.shape)]
        high = [self.axes.get(axis, ("", size))[1] for axis, size in enumerate(example.shape)]
        return low, high

    def as_inputs(self):
        from poros_py import Input

        names = {axis: name for axis, (name, _) in self.axes.items()}
        return tuple(
            Input(min=low, max=high, example=example, names=names)
            for example in self.examples
            for low, high in [self.limits(example)]
        )


class Poros:
    modes = ("poros_py",)

    def __init__(self):
        from poros_py import compile

        self._compile = compile

    def compile(self, model, inputs):
        return self._compile(model, inputs)

    def enter(self, mode, compiled):
        return compiled

    def leave(self):
        pass


class Eager(Poros):
    modes = ("Eager",)

    def __init__(self):
        self._compile = lambda model, _: model

    def compile_ranged(self, model, ranged):
        return model


class TorchTensorRT(Poros):
    modes = ("Torch-TensorRT", "Torch-TensorRT with graphs")

    def __init__(self):
        import torch_tensorrt

        logging.disable(logging.WARNING)  # It warns once for each layer.
        self._library = torch_tensorrt

    def compile(self, model, inputs):
        return self._library.compile(model, ir="dynamo", inputs=list(inputs))

    def compile_ranged(self, model, ranged):
        dims = {axis: torch.export.Dim(x, min=1, max=n) for axis, (x, n) in ranged.axes.items()}
        shapes = [dims] * len(ranged.examples)
        program = torch.export.export(model, ranged.examples, dynamic_shapes=shapes)
        return self._library.dynamo.compile(program, inputs=list(ranged.examples))

    def enter(self, mode, compiled):
        if mode == self.modes[0]:
            return compiled
        return self._library.runtime.enable_cudagraphs(compiled).__enter__()


class Inductor(Poros):
    modes = ("Inductor",)

    def __init__(self):
        import torch._inductor.compile_fx

        torch._inductor.config.freezing = True

    def compile(self, model, inputs, dynamic=None):
        is_3d = any(isinstance(module, torch.nn.Conv3d) for module in model.modules())
        model = model.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)
        compiled = torch.compile(model, mode="reduce-overhead", dynamic=dynamic)
        return lambda *inputs: compiled(*inputs).clone()  # Its next call overwrites the output.

    def compile_ranged(self, model, ranged):
        return self.compile(model, ranged.examples, dynamic=True)

    def leave(self):
        torch.compiler.reset()


CONTENDERS = {
    "poros_py": Poros,
    "Torch-TensorRT": TorchTensorRT,
    "Inductor": Inductor,
    "Eager": Eager,
}
