"""Reads an `INetworkDefinition` back into records that hold no TensorRT object."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from poros_py.errors import PorosError
from poros_py.graph.symbols import corner, evaluate
from poros_py.network.binding import LOGGER, TORCH_DTYPES, trt
from poros_py.network.network import Network
from poros_py.network.records import Input, Layer, NetworkRecord, Shape
from poros_py.replay import can_replay, plain

_PADDING = "stride_nd pre_padding post_padding padding_mode"
_CONVOLUTION = f"num_output_maps kernel_size_nd dilation_nd num_groups {_PADDING}"

# Layer type: the binding's class for it, and the attributes to read.
_PARAMETERS = {
    "ACTIVATION": ("IActivationLayer", "type alpha beta"),
    "ASSERTION": ("IAssertionLayer", "message"),
    "ATTENTION_INPUT": (
        "IAttentionInputLayer",
        "norm_op causal causal_kind decomposable query_form key_value_form",
    ),
    "CAST": ("ICastLayer", "to_type"),
    "CONCATENATION": ("IConcatenationLayer", "axis"),
    "CONDITION": ("IConditionLayer", "conditional"),
    "CONDITIONAL_INPUT": ("IIfConditionalInputLayer", "conditional"),
    "CONDITIONAL_OUTPUT": ("IIfConditionalOutputLayer", "conditional"),
    "CONSTANT": ("IConstantLayer", "shape"),
    "CONVOLUTION": ("IConvolutionLayer", _CONVOLUTION),
    "CUMULATIVE": ("ICumulativeLayer", "op exclusive reverse"),
    "DECONVOLUTION": ("IDeconvolutionLayer", _CONVOLUTION),
    "DEQUANTIZE": ("IDequantizeLayer", "to_type"),
    "EINSUM": ("IEinsumLayer", "equation"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "FILL": ("IFillLayer", "operation shape alpha beta to_type"),
    "GATHER": ("IGatherLayer", "mode axis num_elementwise_dims"),
    "GRID_SAMPLE": ("IGridSampleLayer", "interpolation_mode sample_mode align_corners"),
    "ITERATOR": ("IIteratorLayer", "loop axis reverse"),
    "LOOP_OUTPUT": ("ILoopOutputLayer", "loop kind axis"),
    "LRN": ("ILRNLayer", "window_size alpha beta k"),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", "op0 op1"),
    "NORMALIZATION": ("INormalizationLayer", "axes epsilon num_groups is_v2"),
    "ONE_HOT": ("IOneHotLayer", "axis"),
    "PADDING": ("IPaddingLayer", "pre_padding_nd post_padding_nd"),
    "POOLING": (
        "IPoolingLayer",
        f"type window_size_nd {_PADDING} average_count_excludes_padding blend_factor",
    ),
    "RECURRENCE": ("IRecurrenceLayer", "loop"),
    "REDUCE": ("IReduceLayer", "op axes keep_dims"),
    "RESIZE": (
        "IResizeLayer",
        "resize_mode shape scales coordinate_transformation nearest_rounding"
        " selector_for_single_pixel cubic_coeff exclude_outside",
    ),
    "REVERSE_SEQUENCE": ("IReverseSequenceLayer", "batch_axis sequence_axis"),
    "SCALE": ("IScaleLayer", "mode channel_axis"),
    "SCATTER": ("IScatterLayer", "mode axis"),
    "SHUFFLE": (
        "IShuffleLayer",
        "first_transpose reshape_dims second_transpose zero_is_placeholder",
    ),
    "SLICE": ("ISliceLayer", "mode start shape stride axes"),
    "SOFTMAX": ("ISoftMaxLayer", "axes"),
    "TOPK": ("ITopKLayer", "op k axes indices_type"),
    "TRIP_LIMIT": ("ITripLimitLayer", "loop kind"),
    "UNARY": ("IUnaryLayer", "op"),
}
# The input slot that overrides a parameter. Reading such a parameter logs a warning or an error.
_OVERRIDDEN_BY = {
    "FILL": {"shape": 0, "alpha": 1, "beta": 2},
    "RESIZE": {"shape": 1, "scales": 1},
    "SHUFFLE": {"reshape_dims": 1},
    "SLICE": {"start": 1, "shape": 2, "stride": 3, "axes": 5},
    "TOPK": {"k": 1},
}
_WEIGHTS = {
    "CONSTANT": ("weights",),
    "CONVOLUTION": ("kernel", "bias"),
    "DECONVOLUTION": ("kernel", "bias"),
    "SCALE": ("scale", "shift", "power"),
}


def record_of(net: Network, with_types: bool) -> NetworkRecord:
    """A finished network as records. The simulator needs them `with_types`."""
    layers, why_not_simulated = None, ""
    for typed in dict.fromkeys([with_types, False]):
        try:
            layers = read_layers(net.raw, net.weights, typed)
            break
        except PorosError as error:
            why_not_simulated = why_not_simulated or str(error)
    opt = corner(net.ranges, "opt")
    profile = {
        x.raw.name: (
            [size.min for size in x.shape],
            [evaluate(size.expr, opt) for size in x.shape],
            [size.max for size in x.shape],
        )
        for x in net.inputs
    }
    is_replayable = layers is not None and can_replay([*profile, *net.bound], layers)
    return NetworkRecord(
        read_inputs(net.raw),
        layers or [],
        read_outputs(net.raw),
        profile,
        net.exact_float32,
        net.bound,
        layers is not None,
        why_not_simulated,
        None if is_replayable else net,
    )


def read_inputs(network: Any) -> list[Input]:
    tensors = map(network.get_input, range(network.num_inputs))
    return [
        Input(x.name, _shape(x), _dtype(x), tuple(map(x.get_dimension_name, range(len(x.shape)))))
        for x in tensors
    ]


def read_outputs(network: Any) -> tuple[str, ...]:
    return tuple(network.get_output(index).name for index in range(network.num_outputs))


def read_layers(
    network: Any, weights: Mapping[int, torch.Tensor], with_types: bool = True
) -> list[Layer]:
    """Every layer. Shapes and dtypes are optional: they follow from the rest, and are slow."""
    return [
        _read_layer(network.get_layer(index), weights.get(index), with_types)
        for index in range(network.num_layers)
    ]


def _read_layer(layer: Any, constant: torch.Tensor | None, with_types: bool) -> Layer:
    kind = trt.ILayer.type.fget(layer).name
    inputs = [layer.get_input(slot) for slot in range(layer.num_inputs)]
    outputs = [layer.get_output(slot) for slot in range(layer.num_outputs)]
    parameters = _read_parameters(layer, kind, inputs)
    operands, results = (inputs, outputs) if with_types else ([], [])
    return Layer(
        name=layer.name,
        metadata=layer.metadata,
        type=kind,
        parameters=parameters,
        inputs=tuple(None if tensor is None else tensor.name for tensor in inputs),
        input_shapes=tuple(None if tensor is None else _shape(tensor) for tensor in operands),
        outputs=tuple(tensor.name for tensor in outputs),
        shapes=tuple(map(_shape, results)),
        dtypes=tuple(map(_dtype, results)),
        weights=_read_weights(layer, kind) if constant is None else {"weights": constant},
    )


def _read_parameters(layer: Any, kind: str, inputs: list[Any]) -> dict[str, Any]:
    class_name, attributes = _PARAMETERS.get(kind) or _settings_of_unlisted(kind)
    layer.__class__ = getattr(trt, class_name)  # The binding's way to downcast.
    owner = layer.attention if kind == "ATTENTION_INPUT" else layer
    filled = {slot for slot, tensor in enumerate(inputs) if tensor is not None}
    overridden_by = _OVERRIDDEN_BY.get(kind, {})
    found = {
        name: _setting(owner, name)
        for name in attributes.split()
        if hasattr(type(owner), name) and overridden_by.get(name) not in filled
    }
    if found.get("indices_type") == "INT32":
        del found["indices_type"]  # The default, which the keys in saved files leave out.
    return found


def _setting(layer: Any, name: str) -> Any:
    try:
        return plain(getattr(layer, name))
    except RuntimeError:  # The binding's answer for one that was never set.
        LOGGER.take_errors()
        return None


@functools.cache
def _settings_of_unlisted(kind: str) -> tuple[str, str]:
    """The binding's class for a type of layer, and every attribute of it that can be set."""
    wanted = f"I{kind.replace('_', '')}LAYER"
    name = next((each for each in dir(trt) if each.upper() == wanted), None)
    if name is None or kind.startswith(("PLUGIN", "DIST_")):
        raise PorosError(f"the settings of a {kind} layer cannot be read back")
    members = vars(getattr(trt, name)).items()
    return name, " ".join(key for key, each in members if getattr(each, "fset", None))


def _read_weights(layer: Any, kind: str) -> dict[str, torch.Tensor]:
    found = {}
    for name in _WEIGHTS.get(kind, ()):
        held = getattr(layer, name)
        if held.size == 0:
            continue
        if not isinstance(held, np.ndarray):
            raise PorosError(
                f"the {held.dtype.name} {name} of layer {layer.name!r} cannot be read back;"
                " give them as a constant layer, with its value in the side table"
            )
        found[name] = torch.from_numpy(held.copy())  # The array dies with the network.
    return found


def _shape(tensor: Any) -> Shape:
    try:
        return tuple(tensor.shape)
    except (RuntimeError, ValueError) as error:
        raise PorosError(
            f"TensorRT finds no shape for {tensor.name!r}: {LOGGER.take_errors() or error}"
        ) from error


def _dtype(tensor: Any) -> torch.dtype:
    if tensor.dtype not in TORCH_DTYPES:
        raise PorosError(
            f"the simulator has no {tensor.dtype.name}, the type of {tensor.name!r}; run on a GPU"
        )
    return TORCH_DTYPES[tensor.dtype]
