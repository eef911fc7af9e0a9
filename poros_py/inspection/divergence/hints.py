"""What to do about the differences that ports between Paddle and PyTorch are known to meet."""

import re

from poros_py.inspection.divergence.records import Site

_HINTS = {
    r"training is|dropout\w*\(.*train=True": "call eval() on the model that is training",
    r"of A (transposed|reshaped)": (
        "Paddle's Linear holds [in, out] and PyTorch's [out, in]; poros.copy_weights minds that"
    ),
    r"pd_op\.\w*linear_interp\((?=.*align_mode=1)(?=.*align_corners=False)": (
        "with align_mode=1 Paddle reads position i * ratio, with no half pixel; F.interpolate has "
        "no such mode, so gather the two neighbours and blend them"
    ),
    r"pd_op\.pool.*count_include_pad is": "Paddle's exclusive is `not count_include_pad`",
    r"pd_op\.hardsigmoid": (
        "Paddle's is clamp(x * slope + offset, 0, 1); PyTorch's always has a slope of 1/6"
    ),
    r"padding_algorithm=SAME.*(pad|dilation)": (
        "Paddle's SAME puts an odd element of padding at the end, and resets the dilation to 1"
    ),
    r"pd_op\.dropout.*downgrade_in_infer": "in this mode Paddle multiplies by 1 - p at inference",
    r"pd_op\.grid_sample.*align_corners is": (
        "align_corners is true by default in Paddle, and false in PyTorch"
    ),
}


def hint_for(a: Site, b: Site, cause: str) -> str:
    text = " ".join([a.lines()[0], b.lines()[0], cause])
    is_paddle = "pd_op." in text
    for position, (pattern, hint) in enumerate(_HINTS.items()):
        if (is_paddle or not position) and re.search(pattern, text):
            return hint
    return ""
