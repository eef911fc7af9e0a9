"""Cases for simulated quantisation. They must match to the bit, ties included."""

import itertools

import torch

from graphs.paddle.legacy import raw_op
from graphs.paddle.samples import Catalogue, integers, normal

CASES = Catalogue("quantized", is_legacy=True)
"""Legacy programs, as PaddleSlim writes them."""

# With a scale of 127 / 8, each odd sixteenth is a tie. The ends are out of range.
VALUES = torch.cat([torch.arange(-270, 270) / 16, normal(540) * 5]).reshape(3, 3, 120)
SCALES = torch.tensor([127 / 8, 0.0, 3.7])


def _linear(paddle, op, x, scale, **attributes):
    inputs = {"X": x, "Scale": scale, "ZeroPoint": paddle.full_like(scale, 3)}
    return raw_op(paddle, op, inputs, ("Y",), **attributes)


@CASES.case(VALUES, SCALES, integers(-128, 128, 3, 3, 2, dtype=torch.int8))
def linear(paddle, x, scales, stored):
    results = {}
    for axis, rounding, bits in itertools.product((-1, 0, 1), (0, 1), (8, 4)):
        scale, top = scales[:1] if axis < 0 else scales, 2 ** (bits - 1) - 1
        settings = {"quant_axis": axis, "bit_length": bits, "qmax": top, "qmin": -top - 1}
        name = f"axis {axis}, round_type {rounding}, {bits} bits"
        y = results[name] = _linear(
            paddle, "quantize_linear", x, scale, round_type=rounding, **settings
        )
        results[f"{name}, and back"] = _linear(paddle, "dequantize_linear", y, scale, **settings)
    for op in ("quantize_linear", "dequantize_linear"):
        results[f"observing {op}"] = _linear(paddle, op, x, scales, only_observer=True)
    results["from int8"] = _linear(paddle, "dequantize_linear", stored, scales, quant_axis=1)
    return results


@CASES.case(VALUES, SCALES)
def fake(paddle, x, scales):
    results, outputs = {}, ("Out", "OutScale")
    for rounding in (0, 1):
        settings = {"bit_length": 8, "round_type": rounding}
        for name, inputs, own in [
            ("quantize_dequantize_abs_max", {}, {}),
            ("channel_wise_quantize_dequantize_abs_max", {}, {"quant_axis": 1}),
            (
                "quantize_dequantize_moving_average_abs_max",
                {"InScale": scales[:1]},
                {"is_test": True},
            ),
        ]:
            y, _ = raw_op(paddle, f"fake_{name}", {"X": x, **inputs}, outputs, **settings, **own)
            results[f"{name}, round_type {rounding}"] = y
    return results
