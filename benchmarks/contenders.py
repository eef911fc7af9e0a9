"""Each contender, as its own documentation has a user call it."""

import logging

import torch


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


class TorchTensorRT(Poros):
    modes = ("Torch-TensorRT", "Torch-TensorRT with graphs")

    def __init__(self):
        import torch_tensorrt

        logging.disable(logging.WARNING)  # It warns once for each layer.
        self._library = torch_tensorrt

    def compile(self, model, inputs):
        return self._library.compile(model, ir="dynamo", inputs=list(inputs))

    def enter(self, mode, compiled):
        if mode == self.modes[0]:
            return compiled
        return self._library.runtime.enable_cudagraphs(compiled).__enter__()


class Inductor(Poros):
    modes = ("Inductor",)

    def __init__(self):
        import torch._inductor.compile_fx

        torch._inductor.config.freezing = True

    def compile(self, model, inputs):
        compiled = torch.compile(
            model.to(memory_format=torch.channels_last), mode="reduce-overhead"
        )
        return lambda *inputs: compiled(*inputs).clone()  # Its next call overwrites the output.

    def leave(self):
        torch.compiler.reset()


CONTENDERS = {
    "poros_py": Poros,
    "Torch-TensorRT": TorchTensorRT,
    "Inductor": Inductor,
    "Eager": Eager,
}
