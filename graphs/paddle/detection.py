"""Cases for the detection ops: order, ties, no boxes, and each image's count."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, integers, normal

CASES = Catalogue("detection")
"""These are all in engines."""
SIZED_BY_DATA = Catalogue("detection")


def uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def boxes(*shape, span=20, seed=0):
    corner = uniform(*shape, 2, seed=seed) * span
    return torch.cat([corner, corner + 1 + uniform(*shape, 2, seed=seed + 1) * 12], -1)


def awkward_boxes(*shape):
    """On a small grid, so that many are equal, touch, have no area or are inverted."""
    corner = integers(0, 4, *shape, 2)
    return torch.cat([corner, corner + integers(-1, 5, *shape, 2, seed=1)], -1).float()


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


def spread(results):
    return {f"{name} {i}": y for name, ys in results.items() for i, y in enumerate(ys)}


def multiclass_nms(paddle, boxes, scores, counts=None, **changes):
    settings = {"least": 0.3, "each": 20, "total": 25, "overlap": 0.4}
    settings |= {"normalized": True, "eta": 1.0, "background": -1}
    return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *(settings | changes).values())


def _nms_settings(paddle, *operands):
    changes = {
        "plain": {},
        "unlimited": {"each": -1, "total": -1, "background": 1},
        "in pixels": {"normalized": False, "each": 5, "total": 100},
        "adaptive": {"overlap": 0.9, "eta": 0.9, "total": 60},
        "no overlap allowed": {"overlap": 0.0},
        "nothing found": {"least": 2.0},
        "nothing wanted": {"total": 0},
    }
    return spread({name: multiclass_nms(paddle, *operands, **c) for name, c in changes.items()})


# The second image has no box above the threshold.
_QUIET_SECOND = torch.tensor([1, 0.2, 1])[:, None, None]
SIZED_BY_DATA.add("nms3", _nms_settings, boxes(3, 60), uniform(3, 4, 60, seed=5) * _QUIET_SECOND)
SIZED_BY_DATA.add("nms3-ties", _nms_settings, awkward_boxes(2, 60), integers(0, 5, 2, 3, 60) / 4)
SIZED_BY_DATA.add(
    "nms3-by-roi", _nms_settings, boxes(70, 3), integers(0, 9, 70, 3) / 8, counts(40, 0, 30)
)


@SIZED_BY_DATA.case(boxes(2, 2500, span=40), uniform(2, 2, 2500, seed=3))
def nms3_over_several_blocks(paddle, boxes, scores):
    settings = {"least": 0.05, "each": -1, "overlap": 0.2}
    return spread(
        {
            "all": multiclass_nms(paddle, boxes, scores, total=-1, **settings),
            "stops early": multiclass_nms(paddle, boxes, scores, total=330, **settings),
        }
    )


@SIZED_BY_DATA.case(boxes(3, 40), uniform(3, 3, 40, seed=5) * _QUIET_SECOND)
def matrix_nms(paddle, boxes, scores):
    def run(*arguments, **settings):
        return paddle.vision.ops.matrix_nms(
            boxes, scores, *arguments, return_index=True, **settings
        )

    return spread(
        {
            "linear": run(0.3, 0.2, 20, 25),
            "gaussian": run(0.3, 0.4, -1, -1, True, 1.5, background_label=-1, normalized=False),
            "nothing found": run(2.0, 0.1, 20, 25),
            "all decayed": run(0.3, 2.0, 20, 25),
        }
    )


@SIZED_BY_DATA.case(awkward_boxes(1, 30), uniform(1, 2, 30))
def matrix_nms_of_awkward_boxes(paddle, boxes, scores):
    found = paddle.vision.ops.matrix_nms(boxes, scores, 0.1, 0.01, -1, -1, background_label=-1)
    return spread({"linear": found[:2]})


# Each box suppresses only the next, which takes a round for each.
_CHAIN = torch.arange(70.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 4, 4])


@SIZED_BY_DATA.case(boxes(50), awkward_boxes(50), _CHAIN, uniform(50))
def nms(paddle, boxes, awkward, chain, scores):
    run = paddle.vision.ops.nms
    return {
        "in order": run(boxes, 0.3),
        "by score": run(boxes, 0.3, scores),
        "awkward": run(awkward, 0.25),
        "chain": run(chain, 0.5),
    }


@SIZED_BY_DATA.case(
    uniform(3, 3, 4, 5),
    normal(3, 12, 4, 5) * torch.tensor([0.3, 0.3, 3])[:, None, None, None],
    torch.tensor([[24.0, 30], [0.5, 0.5], [16, 12]]),
    boxes(4, 5, 3),
    uniform(4, 5, 3, 4, seed=4) + 0.5,
)
def proposals(paddle, *operands):
    def run(*settings):
        return paddle.vision.ops.generate_proposals(*operands, *settings, return_rois_num=True)

    return spread(
        {
            "plain": run(40, 12, 0.5, 0.0, 1.0, False),
            "pixel offset": run(-1, -1, 0.4, 4.0, 1.0, True),
            "adaptive": run(100, 30, 0.9, 2.0, 0.8, False),
            "no NMS": run(-1, 5, 0.0, 3.0, 1.0, False),
        }
    )


_SCALES = torch.tensor([1.0, 2, 4, 1 / 8, 0])[:, None]
# Exactly on the levels' bounds, then at random.
_ROIS = torch.cat([torch.tensor([0, 0, 56.0, 56]) * _SCALES, boxes(20) * uniform(20, 1) * 40])


@SIZED_BY_DATA.case(_ROIS, counts(10, 0, 15), normal(3, 2, 12, 14))
def pyramid(paddle, rois, counts, x):
    results = {}
    for offset in (False, True):
        levels, order, level_counts = paddle.vision.ops.distribute_fpn_proposals(
            rois, 2, 8, 4, 112, offset, counts
        )
        results[f"offset {offset}"] = [*levels, order, *level_counts]
    results["pooled"] = [
        paddle.vision.ops.roi_align(x, level, count, 2, 1 / 32, ratio)
        for level, count, ratio in zip(levels, level_counts, [2, -1] * 4, strict=False)
    ]
    return spread(results)


_REGIONS = torch.cat([boxes(5) - 4, torch.tensor([[3, 3, 3, 3], [-9, -9, 40, 2.0]])])


@SIZED_BY_DATA.case(dynamic_input(3, 2, (6, 9, 14), (7, 12, 16)), _REGIONS, counts(3, 0, 4))
def adaptive_roi_align(paddle, x, boxes, counts):
    run = paddle.vision.ops.roi_align
    return {
        "aligned": run(x * 2, boxes, counts, (2, 3), 0.5),
        "unaligned": run(x, boxes, counts, 3, 1.0, 0, aligned=False),
    }


@CASES.case(
    dynamic_input(1, 2, (2, 3, 5), (2, 4, 6)), dynamic_input(1, 3, (20, 30, 50), (30, 40, 48))
)
def priors(paddle, x, image):
    run = paddle.vision.ops.prior_box
    return spread(
        {
            "plain": run(x, image, [4.0]),
            "flipped": run(
                x, image, [4.0, 9.0], [9.0, 25.0], [2.0, 0.5, 3.0], flip=True, clip=True
            ),
            "Caffe's order": run(
                x, image, [4.0], [9.0], [2.0], steps=[8.0, 6.0], min_max_aspect_ratios_order=True
            ),
        }
    )


@CASES.case(boxes(5), uniform(5, 4) + 0.1, boxes(3, seed=2), normal(5, 5, 4))
def box_coding(paddle, priors, variances, targets, deltas):
    results = {}
    for name, given in {"tensor": variances, "list": [0.1, 0.2, 0.3, 0.4], "none": None}.items():
        for normalized in (True, False):
            code = paddle.vision.ops.box_coder
            results[f"{name}, normalized {normalized}"] = [
                paddle._C_ops.box_coder(priors, None, *each, normalized, axis, [])
                if given is None
                else code(priors, given, *each, normalized, axis)
                for *each, axis in [
                    (targets, "encode_center_size", 0),
                    (deltas, "decode_center_size", 0),
                    (deltas, "decode_center_size", 1),
                ]
            ]
    return spread(results)
