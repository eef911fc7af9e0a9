"""The float32 entries that do not become engines whole, each with what its reason must say."""

import torch

from poros_py.testing.opinfo.running import Verdict

_GROUPS = {
    (Verdict.CONSTANT, ""): """
        arange broadcast_shapes contiguous eye full linspace logspace ones scalar_tensor zeros""",
    (Verdict.FALLS_BACK, "a size depends on a tensor's values"): """
        __getitem__ argwhere masked_select nonzero repeat_interleave unique unique_consecutive""",
    (Verdict.FALLS_BACK, "does not compute in float64"): """
        double float_power full_like log_softmax.with_dtype new_full new_ones new_zeros
        nn.functional.softmin.with_dtype ones_like softmax.with_dtype to zeros_like""",
    (Verdict.FALLS_BACK, "does not compute in uint8"): "byte",
    (Verdict.FALLS_BACK, "does not compute in int8"): "char",
    (Verdict.FALLS_BACK, "does not compute in int16"): "short",
    (Verdict.FALLS_BACK, "does not compute in uint64"): "hash_tensor",
    (Verdict.FALLS_BACK, "updates its running statistics"): "nn.functional.instance_norm",
    (Verdict.FALLS_BACK, "draws random numbers"): """
        nn.functional.multi_head_attention_forward nn.functional.scaled_dot_product_attention""",
    (Verdict.REFUSED, "cannot be captured"): "combinations narrow tensor_split",
}
EXPECTED = {entry: outcome for outcome, entries in _GROUPS.items() for entry in entries.split()}
if torch.__version__ >= "2.14":
    del EXPECTED["combinations"]  # Its export was repaired.
