"""Arguments for the sweep of functions, where Paddle's examples are missing or leave settings out.

`r` makes a normal tensor of a shape, `u` a uniform one, `i(low, high, ...)` one of integers, and
`t` one of given values. The names leave out `paddle.`, and `F.` is `nn.functional.`.
"""

_NAN = "t([[1, np.nan, 3, 2], [4, 0, 1, 7], [np.nan] * 4], 'float32')"
_WINDOWS = ["[3, 2], [2, 1], [1, 0, 2, 1], [1, 2]", "2, 2"]
_SHIFTS = "i(-99, 99, 40).astype('int32'), i(-3, 36, 40).astype('int32')"
_ROIS = "t([[1, 0, 6, 5], [0, 2, 7, 4]], 'float32'), t([2], 'int32')"

_CALLS = {
    "F.unfold": [f"r(2, 3, 6, 5), {each}" for each in _WINDOWS],
    "F.fold": ["r(2, 12, 9), [6, 5], [3, 2], [2, 1], [1, 0], [1, 2]"],
    "F.affine_grid": [
        f"r(2, {rank}, {rank + 1}), [2, 1, {sizes}], {corners}"
        for rank, sizes in [(2, "3, 4"), (2, "1, 3"), (3, "2, 3, 4")]
        for corners in (True, False)
    ],
    "F.max_unpool2d": ["r(1, 2, 2, 2), i(0, 25, 1, 2, 2, 2).astype('int32'), 3, 2"],
    "F.lp_pool2d": ["r(1, 2, 6, 7), 2, 3, 2, 1, True", "u(1, 6, 7, 2), 3, 2, data_format='NHWC'"],
    "F.gelu": ["r(9)", "r(9), True"],
    "F.tanh F.tanh_ F.softplus": ["r(9) * 9"],
    "F.grid_sample": ["r(1, 2, 4, 5), r(1, 3, 3, 2)"],
    "F.upsample": ["r(1, 2, 3, 4), [5, 7]"],
    "F.mse_loss": ["r(4, 3), r(4, 3)"],
    "F.dice_loss": ["u(4, 3), i(0, 3, 4, 1)"],
    "F.label_smooth": ["u(4, 3)", "u(4, 3), u(1, 3), 0.3"],
    "F.conv1d_transpose": ["r(1, 2, 5), r(2, 3, 2), stride=2"],
    "F.scaled_dot_product_attention": [
        "r(1, 5, 2, 8), r(1, 5, 2, 8), r(1, 5, 2, 8), is_causal=True, training=False"
    ],
    "F.avg_pool1d": ["r(1, 2, 7), 3, 2, 1"],
    "F.lp_pool1d": ["r(1, 2, 7), 2, 3, 2"],
    "F.embedding": ["i(0, 4, 2, 3), r(4, 2), 1"],
    "F.rrelu": ["r(9), training=False"],
    "F.maxout": ["r(1, 2, 2, 6), 3, -1"],
    "F.sequence_mask": ["i(0, 5, 2, 3)", "i(0, 5, 4), 3, 'bool'"],
    "F.cross_entropy": [
        "r(6, 4) * 50, i(0, 4, 6), ignore_index=1, reduction='none'",
        "r(2, 4, 3), i(0, 4, 2, 3), axis=1",
        "u(6, 4), i(0, 4, 6), weight=u(4), use_softmax=False",
    ],
    "F.nll_loss": [
        "r(6, 4), i(0, 4, 6), u(4), 1",
        "r(2, 4, 2, 3), i(0, 4, 2, 2, 3), reduction='none'",
        "r(2, 4), i(1, 2, 2), ignore_index=1",
    ],
    "F.binary_cross_entropy_with_logits": ["r(3, 4), u(3, 4), None, 'none', u(4) * 3"],
    "F.smooth_l1_loss": ["r(9), r(9), 'none', 0.7"],
    "F.kl_div": ["r(3, 4), r(3, 4), 'none'", "r(3, 4), r(3, 4), 'batchmean', True"],
    "vision.ops.generate_proposals": [
        "u(1, 2, 3, 3), r(1, 8, 3, 3), t([[9.0, 9]]), u(3, 3, 2, 4).cumsum(-1) * 4, "
        "u(3, 3, 2, 4), return_rois_num=True"
    ],
    "vision.ops.psroi_pool vision.ops.roi_pool": [f"r(1, 8, 8, 8), {_ROIS}, 2"],
    "vision.ops.matrix_nms": ["u(1, 9, 4).cumsum(-1), u(1, 3, 9), 0.2, 0.1, 6, 8"],
    "put_along_axis": [
        *(
            f"r(3, 4), i(0, 4, 3, 5), r(3, 5), 1, '{how}', {own}, False"
            for how, own in [("assign", True), ("add", False), ("mul", True), ("amin", False)]
        ),
        "r(3, 4), i(0, 3, 5, 4), r(5, 4), 0, 'mean', True, False",
        "i(-9, 9, 3, 4), i(0, 4, 3, 5), i(-9, 9, 3, 5), 1, 'mean', False, False",
    ],
    "median nanmedian": [
        f"{_NAN}, 1",
        f"{_NAN}, 1, True, 'min'",
        "r(3, 4, 5), 1, mode='min'",
        "r(2, 3), None, True",
        "i(0, 99, 3, 4), 1",
    ],
    "isin": ["i(0, 9, 3, 4), i(0, 9, 3)", "i(0, 99, 4, 9), i(0, 99, 40), invert=True"],
    "argsort": ["r(2, 3, 4), 1", "i(0, 2, 80), stable=True", "i(0, 2, 80), -1, True, True"],
    "mode": ["i(0, 3, 6, 9)", "i(0, 3, 7, 6), 0, True"],
    "cummax cummin": ["i(0, 4, 3, 9), 1", f"{_NAN}, 1"],
    "unique": ["i(0, 4, 3, 4), True, True, True", "i(0, 2, 2, 9), True, True, True, 1"],
    "unique_consecutive": ["i(0, 2, 3, 4), True, True", "i(0, 2, 2, 9), True, True, 1"],
    "histogram": ["r(50), 5", "r(50), 4, -1, 1, u(50)", "r(50), 4, -1, 1, None, True", "u(1), 3"],
    "bincount": ["i(0, 5, 9), None, 8", "i(0, 5, 9), i(0, 5, 9)"],
    "searchsorted": ["t([1.0, 2, 2, 5]), t([2, np.nan, np.inf, -np.inf, 0], 'float32')"],
    "bitwise_left_shift bitwise_right_shift": [_SHIFTS, f"{_SHIFTS}, False"],
    "logit": ["t([-1.0, 0, 0.5, 1, 2])", "t([-1.0, 0, 0.5, 1, 2]), 0.1"],
    "heaviside fmax fmin copysign": [f"{_NAN} - 1, r(4)"],
    "cross": ["r(2, 3, 3), r(2, 3, 3)"],
    "diag": ["r(3), -1, 6", "r(3, 5), 1"],
    "renorm": ["r(3, 4, 2), 2, -2, 2"],
    "dist": [f"r(3, 4), r(4), {p}" for p in (0, 1, 3, "np.inf", "-np.inf")],
    "norm": ["r(2, 3, 4), 'fro', [0, 2], True", "r(3, 4), 'fro'"],
    "shape": ["r(2, 3)"],
    "clone argwhere": ["i(0, 2, 2, 3)"],
    "softmax": ["r(2, 3), 1"],
    "div_ sub_ true_divide": ["r(2, 3), r(3)"],
    "less_": ["r(3), r(3)"],
    "logical_and_ logical_or_": ["r(9) > 0, r(9) > 0"],
    "view_as_complex": ["r(3, 2)"],
    "view_as_real": ["paddle.complex(r(3), r(3))"],
    "layer_norm": ["r(2, 5), [5]"],
    "group_norm": ["r(2, 4, 3, 3), 2"],
    # Enough numbers to compare the distributions by.
    "rand randn standard_normal": ["[9000]"],
    "uniform": ["[9000], 'float32', 2, 5"],
    "normal": ["3.0, 2.0, [9000]"],
    "randint": ["2, 5, [9000]"],
    "erfinv": ["t([-2.0, -1, 0.3, 1, 2])"],
    "bernoulli poisson standard_gamma": ["u(9000) / 2"],
    "binomial": ["i(1, 9, 9000), u(9000) / 2"],
    "multinomial": ["u(6), 9000, True"],
}
MORE_CALLS = {names.replace("F.", "nn.functional."): calls for names, calls in _CALLS.items()}
