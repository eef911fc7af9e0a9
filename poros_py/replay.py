"""Makes a TensorRT network again from its records, and builds it.

This file imports only the standard library: the builder's worker runs it without PyTorch, and a
reproducer script holds a copy of it. A job is plain data, which `builder/jobs.py` writes.
"""

from collections.abc import Callable, Iterable
from typing import Any

# A type of layer: the method that adds it, then its arguments. A number is an input slot, `*` is
# all inputs, `name:Enum` and `name` are parameters, `@name` is weights, and `#` is the last layer's
# index: `add_attention` adds two layers.
_CONVOLUTION = "0 num_output_maps kernel_size_nd @kernel @bias"
_ADDERS = {
    "ACTIVATION": "add_activation 0 type:ActivationType",
    "ASSERTION": "add_assertion 0 message",
    "ATTENTION_INPUT": "add_attention 0 1 2 norm_op:AttentionNormalizationOp causal",
    "ATTENTION_OUTPUT": "get_layer #",
    "CAST": "add_cast 0 to_type:DataType",
    "CONCATENATION": "add_concatenation *",
    "CONDITION": "set_condition 0",
    "CONDITIONAL_INPUT": "add_input 0",
    "CONDITIONAL_OUTPUT": "add_output 0 1",
    "CONSTANT": "add_constant shape @weights",
    "CONVOLUTION": f"add_convolution_nd {_CONVOLUTION}",
    "CUMULATIVE": "add_cumulative 0 1 op:CumulativeOperation exclusive reverse",
    "DECONVOLUTION": f"add_deconvolution_nd {_CONVOLUTION}",
    "EINSUM": "add_einsum * equation",
    "ELEMENTWISE": "add_elementwise 0 1 op:ElementWiseOperation",
    "FILL": "add_fill shape operation:FillOperation to_type:DataType",
    "GATHER": "add_gather_v2 0 1 mode:GatherMode",
    "GRID_SAMPLE": "add_grid_sample 0 1",
    "IDENTITY": "add_identity 0",
    "ITERATOR": "add_iterator 0 axis reverse",
    "LOOP_OUTPUT": "add_loop_output 0 kind:LoopOutput axis",
    "LRN": "add_lrn 0 window_size alpha beta k",
    "MATRIX_MULTIPLY": "add_matrix_multiply 0 op0:MatrixOperation 1 op1:MatrixOperation",
    "NORMALIZATION": "add_normalization 0 1 2 axes",
    "ONE_HOT": "add_one_hot 0 1 2 axis",
    "PADDING": "add_padding_nd 0 pre_padding_nd post_padding_nd",
    "PARAMETRIC_RELU": "add_parametric_relu 0 1",
    "POOLING": "add_pooling_nd 0 type:PoolingType window_size_nd",
    "RECURRENCE": "add_recurrence 0",
    "REDUCE": "add_reduce 0 op:ReduceOperation axes keep_dims",
    "RESIZE": "add_resize 0",
    "REVERSE_SEQUENCE": "add_reverse_sequence 0 1",
    "SCALE": "add_scale_nd 0 mode:ScaleMode @shift @scale @power channel_axis",
    "SCATTER": "add_scatter 0 1 2 mode:ScatterMode",
    "SELECT": "add_select 0 1 2",
    "SHAPE": "add_shape 0",
    "SHUFFLE": "add_shuffle 0",
    "SLICE": "add_slice 0 start shape stride",
    "SOFTMAX": "add_softmax 0",
    "SQUEEZE": "add_squeeze 0 1",
    "TOPK": "add_topk 0 op:TopKOperation k axes",
    "TRIP_LIMIT": "add_trip_limit 0 kind:TripLimit",
    "UNARY": "add_unary 0 op:UnaryOperation",
    "UNSQUEEZE": "add_unsqueeze 0 1",
}
_SCOPES = {"loop": "add_loop", "conditional": "add_if_conditional"}

AddressOf = Callable[[Any], int]
"""Finds the memory of one of a job's weights."""


class NotReplayed(Exception):
    """The records do not give the network that they were read from."""


def can_replay(inputs: Iterable[str], layers: Iterable[Any]) -> bool:
    """Whether each layer can be added in its turn: its type is known, and its operands are made."""
    made = set(inputs)
    for layer in layers:
        words = _ADDERS.get(layer.type, "").split()
        needed = [x for slot, x in enumerate(layer.inputs) if "*" in words or str(slot) in words]
        is_plain = layer.type != "ATTENTION_INPUT" or not any(layer.inputs[3:])
        if not words or not is_plain or not made.issuperset(needed):
            return False
        made.update(layer.outputs)
    return True


def plain(value: Any) -> Any:
    """A layer's setting as the records hold it."""
    if value is None or isinstance(value, int | float | str):
        return value
    if hasattr(value, "name"):  # An enum member, a loop or a conditional.
        return value.name
    try:
        return tuple(value)
    except ValueError:  # Before 1.6, unset dimensions have a negative length.
        return None


def network_of(trt: Any, builder: Any, job: dict[str, Any], address_of: AddressOf) -> Any:
    """The job's `INetworkDefinition`, with its layers in their first order."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    tensors: dict[str, Any] = {}
    for name, dtype, shape, dimension_names in job["inputs"]:
        tensors[name] = network.add_input(name, getattr(trt.DataType, dtype), shape)
        for axis, dimension_name in enumerate(dimension_names):
            if dimension_name:
                tensors[name].set_dimension_name(axis, dimension_name)
    scopes: dict[str, Any] = {}
    layers: list[Any] = []
    for record in job["layers"]:
        owner = network
        for scope, add in _SCOPES.items():
            if name := record["parameters"].get(scope):
                owner = scopes[name] = scopes.get(name) or getattr(network, add)()
        layer = _add(trt, owner, record, tensors, address_of)
        _set_up(layer, record["parameters"])
        if record["type"] == "ATTENTION_INPUT":
            layer = network.get_layer(len(layers))
        layer.name, layer.metadata = record["name"], record["metadata"]
        for slot, name in enumerate(record["outputs"]):
            tensors[name] = layer.get_output(slot)
            tensors[name].name = name
        _connect(layer, record, tensors)
        layers.append(layer)
    for layer, record in zip(layers, job["layers"], strict=True):
        _connect(layer, record, tensors)  # A recurrence reads a layer that comes after it.
    for name in job["outputs"]:
        network.mark_output(tensors[name])
    return network


def _add(
    trt: Any, owner: Any, record: dict[str, Any], tensors: dict[str, Any], address_of: AddressOf
) -> Any:
    method, *words = _ADDERS[record["type"]].split()
    parameters, inputs = record["parameters"], record["inputs"]

    def argument(word: str) -> Any:
        name, _, enum = word.partition(":")
        if word == "*":
            return [tensors[each] for each in inputs]
        if word == "#":
            return owner.num_layers - 1
        if word.isdigit():
            return tensors[inputs[int(word)]]
        if word.startswith("@"):
            held = record["weights"].get(word[1:])
            if held is None:
                return trt.Weights()
            return trt.Weights(getattr(trt.DataType, held[0]), address_of(held), held[1])
        if name not in parameters:  # An input overrides it, so any value will do.
            return 1 if name == "k" else [1] if record["type"] == "FILL" else []
        return getattr(getattr(trt, enum), parameters[name]) if enum else parameters[name]

    method += "_v2" if parameters.get("is_v2") else ""
    layer = getattr(owner, method)(*map(argument, words))
    if layer is None:
        raise NotReplayed(f"TensorRT refuses layer {record['name']!r}")
    return layer


def _set_up(layer: Any, parameters: dict[str, Any]) -> None:
    """Gives the layer the settings that adding it did not, and checks that it has them all."""
    wanted: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in parameters.items()
        if name not in _SCOPES and value is not None
    }

    def differs(name: str) -> bool:
        return repr(plain(getattr(layer, name))) != repr(wanted[name])  # NaN equals NaN.

    for name in filter(differs, wanted):
        value, present = wanted[name], getattr(layer, name)
        is_enum = isinstance(value, str) and not isinstance(present, str)
        setattr(layer, name, getattr(type(present), value) if is_enum else value)
    if unset := list(filter(differs, wanted)):
        raise NotReplayed(f"layer {layer.name!r} does not take its {', '.join(unset)}")


def _connect(layer: Any, record: dict[str, Any], tensors: dict[str, Any]) -> None:
    for slot, name in enumerate(record["inputs"]):
        present = layer.get_input(slot) if slot < layer.num_inputs else None
        if name in tensors and (present is None or present.name != name):
            layer.set_input(slot, tensors[name])


def config_of(trt: Any, builder: Any, job: dict[str, Any]) -> Any:
    """The builder's settings. Raise `Settings.version` whenever this sets anything else."""
    config = builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.STRICT_NANS)
    if job["exact_float32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if job["workspace_bytes"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job["workspace_bytes"])
    if job["describes_layers"]:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    dynamic = [name for name, _, shape, _ in job["inputs"] if -1 in shape]
    for shapes in job["profiles"] if dynamic else ():
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *shapes[name])
        config.add_optimization_profile(profile)
    return config


def runtime_config_of(trt: Any, engine: Any, specializes: bool = False) -> Any:
    """TensorRT-RTX's settings for an engine's contexts. The caller provides scratch memory."""
    config = engine.create_runtime_config()
    strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
    config.set_execution_context_allocation_strategy(strategy)
    # Never LAZY, the default: kernels that are swapped in later would not have been verified.
    when = trt.DynamicShapesKernelSpecializationStrategy
    config.dynamic_shapes_kernel_specialization_strategy = when.EAGER if specializes else when.NONE
    return config
