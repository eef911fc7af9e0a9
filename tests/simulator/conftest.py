"""A rig for raw networks: the simulator must match an expectation, and an engine the simulator."""

import pytest
import torch

from poros_py import replay
from poros_py.builder.jobs import job_of
from poros_py.builder.keys import Settings
from poros_py.errors import first_line
from poros_py.network.binding import LOGGER, TORCH_DTYPES, TRT_DTYPES, trt
from poros_py.network.reading import read_inputs, read_layers, read_outputs
from poros_py.network.records import NetworkRecord
from poros_py.simulator import Simulation

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class Rig:
    def __init__(self, builder):
        self.builder = builder
        self.network = builder.create_network(
            1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        self.inputs = {}
        self.side_table = {}
        self._expected = {}
        self._alive = []

    @staticmethod
    def random(*shape):
        """Values that TF32 holds exactly, so that tolerances can stay tight."""
        return torch.randn(shape).half().float()

    def input(self, value, dynamic=()):
        """An input. Its `dynamic` axes may be anything up to twice their size."""
        value, name = torch.as_tensor(value), f"input{len(self.inputs)}"
        self.inputs[name] = value.contiguous()
        shape = [-1 if axis in dynamic else size for axis, size in enumerate(value.shape)]
        return self.network.add_input(name, TRT_DTYPES[value.dtype], shape)

    def weights(self, value):
        value = value.contiguous()
        self._alive.append(value)
        return trt.Weights(TRT_DTYPES[value.dtype], value.data_ptr(), value.numel())

    def constant(self, value):
        value = torch.as_tensor(value)
        if value.dtype == torch.bfloat16:
            self.side_table[self.network.num_layers] = value
        return self.add("constant", tuple(value.shape), self.weights(value))

    def layer(self, kind, *args, inputs=None, **attributes):
        """Calls `add_<kind>`, then fills input slots and sets attributes."""
        LOGGER.take_errors()
        layer = getattr(self.network, f"add_{kind}")(*args)
        assert layer is not None, LOGGER.take_errors()
        for slot, tensor in (inputs or {}).items():
            layer.set_input(slot, tensor)
        for name, value in attributes.items():
            enum = type(getattr(layer, name)) if isinstance(value, str) else None
            setattr(layer, name, getattr(enum, value) if enum else value)
        assert not (errors := LOGGER.take_errors()), errors  # A setter only logs its refusal.
        return layer

    def add(self, kind, *args, **settings):
        return self.layer(kind, *args, **settings).get_output(0)

    def binary(self, op, a, b):
        return self.add("elementwise", a, b, getattr(trt.ElementWiseOperation, op))

    def expect(self, name, tensor, expected, tolerance=None):
        expected = torch.as_tensor(expected)
        tensor.name = name
        self.network.mark_output(tensor)
        assert name not in self._expected
        default = TOLERANCES.get(expected.dtype, 0)
        self._expected[name] = expected, default if tolerance is None else tolerance

    def simulation(self):
        return Simulation(self.network, self.side_table)

    def simulate(self, *outputs):
        for tensor in outputs:
            self.network.mark_output(tensor)
        return self.simulation()(list(self.inputs.values()))

    def check(self, build=True):
        simulated = dict(zip(self._expected, self.simulate(), strict=True))
        expected = {name: value for name, (value, _) in self._expected.items()}
        self._compare("simulator", simulated, "expectation", expected)
        self._check_replay()
        if build:
            plan = self._build()
            if torch.cuda.is_available():
                self._compare("engine", self._execute(plan), "simulator", simulated)

    def _check_replay(self):
        """The builder's worker must get the same network from its records."""

        def job(network):
            layers = read_layers(network, self.side_table, with_types=False)
            record = NetworkRecord(read_inputs(network), layers, read_outputs(network), {}, False)
            return job_of(record, Settings(), lambda weight: weight)

        first = job(self.network)
        if replay.can_replay(self.inputs, read_layers(self.network, self.side_table, False)):
            again = replay.network_of(trt, self.builder, first, lambda held: held[2].data_ptr())
            for ours, theirs in zip(job(again)["layers"], first["layers"], strict=True):
                assert repr(ours) == repr(theirs)

    def _build(self):
        LOGGER.take_errors()
        config, profile = (
            self.builder.create_builder_config(),
            self.builder.create_optimization_profile(),
        )
        for index, (name, value) in enumerate(self.inputs.items()):
            tensor = self.network.get_input(index)
            if tensor.is_shape_tensor:
                usual = value.flatten().tolist()
                profile.set_shape_input(name, usual, usual, usual)
            elif -1 in tuple(tensor.shape):
                sizes = list(zip(tensor.shape, value.shape, strict=True))
                highest = [max(2 * size, 2) if fixed < 0 else size for fixed, size in sizes]
                usual = [max(size, 1) if fixed < 0 else size for fixed, size in sizes]
                profile.set_shape(name, tuple(value.shape), usual, highest)
        config.add_optimization_profile(profile)
        plan = self.builder.build_serialized_network(self.network, config)
        assert plan is not None, f"the build failed: {LOGGER.take_errors()}"
        return plan

    def _execute(self, plan):
        runtime = trt.Runtime(LOGGER)
        engine = runtime.deserialize_cuda_engine(plan)
        assert engine is not None, f"the engine did not load: {LOGGER.take_errors()}"
        context = engine.create_execution_context()
        assert context is not None, f"no context: {LOGGER.take_errors()}"
        buffers, spare = {}, torch.empty(64, device="cuda")  # Empty tensors need an address too.
        for name, value in self.inputs.items():
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            buffers[name] = value if on_host else value.cuda()
            context.set_input_shape(name, tuple(value.shape))
            context.set_tensor_address(name, buffers[name].data_ptr() or spare.data_ptr())
        for name in self._expected:
            shape, dtype = context.get_tensor_shape(name), engine.get_tensor_dtype(name)
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            device = "cpu" if on_host else "cuda"
            buffers[name] = torch.full(tuple(shape), 77, device=device).to(TORCH_DTYPES[dtype])
            context.set_tensor_address(name, buffers[name].data_ptr() or spare.data_ptr())
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        assert context.execute_async_v3(stream.cuda_stream), LOGGER.take_errors()
        stream.synchronize()
        return {name: buffers[name].cpu() for name in self._expected}

    def _compare(self, source, found, reference, wanted):
        """Fails once, naming every output that differs."""
        faults = []
        for name, (_, tolerance) in self._expected.items():
            a, b = found[name], wanted[name]
            try:
                torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                detail = first_line(error)
                if (a.shape, a.dtype) == (b.shape, b.dtype):
                    a, b = a.flatten(), b.flatten()
                    close = a.isclose(b, tolerance, tolerance, True) if tolerance else a == b
                    at = (~close & ~(a.isnan() & b.isnan())).nonzero().flatten()
                    detail = (
                        f"{len(at)} of {len(a)} differ; at {at[:8].tolist()} the {source} has"
                        f" {a[at[:8]].tolist()}, the {reference} {b[at[:8]].tolist()}"
                    )
                faults.append(f"{name}: {detail}")
        if faults:
            pytest.fail("\n".join([f"{source} and {reference} disagree:", *faults]), pytrace=False)


@pytest.fixture(scope="session")
def trt_builder():
    return trt.Builder(LOGGER)


@pytest.fixture
def rig(trt_builder):
    torch.manual_seed(0)
    return Rig(trt_builder)
