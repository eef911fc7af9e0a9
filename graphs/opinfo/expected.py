"""The float32 entries that do not become engines whole, each with what its reason must say."""

import torch

from poros_py.testing.opinfo.running import Verdict

_GROUPS = {
    (Verdict.CONSTANT, ""): """
        arange broadcast_shapes contiguous eye full linspace logspace ones scalar_tensor zeros""",
    (Verdict.FALLS_BACK, "a size depends on a tensor's values"): """
        repeat_interleave unique unique_consecutive""",
    (Verdict.FALLS_BACK, "does not compute in float64"): """
        float_power log_softmax.with_dtype nn.functional.softmin.with_dtype softmax.with_dtype""",
    (Verdict.FALLS_BACK, "draws random numbers"): """
        nn.functional.multi_head_attention_forward nn.functional.scaled_dot_product_attention""",
    (Verdict.REFUSED, "cannot be captured"): "combinations tensor_split",
}
EXPECTED = {entry: outcome for outcome, entries in _GROUPS.items() for entry in entries.split()}
if torch.__version__ >= "2.14":
    del EXPECTED["combinations"]  # Its export was repaired.
