"""Cases for the image rules: convolution, pooling, resizing, norms and detection."""

import torch

from graphs.paddle.samples import Catalogue, dynamic_input, normal, weight

CASES = Catalogue("rules")
BATCH = (1, 2, 3)
IMAGE = dynamic_input(BATCH, 4, (6, 8, 11), (6, 7, 12))
VOLUME = dynamic_input(BATCH, 2, 4, (4, 5, 7), 5)


def resize(paddle, x, method, size=(), scale=(), corners=False, mode=0, layout="NCHW"):
    """The op itself, which accepts more than `F.interpolate` does."""
    op = getattr(paddle._C_ops, f"{method}_interp")
    sizes = [-1] * (3 - len(size)) + list(size)
    return op(x, None, None, None, layout, *sizes, list(scale), method, corners, mode)


def pool(paddle, x, kind, k, stride, pads, ceil=False, exclusive=True, algorithm="EXPLICIT"):
    rank = len(x.shape) - 2
    op = getattr(paddle._C_ops, f"pool{rank}d")
    layout = "NCHW" if rank == 2 else "NCDHW"
    arguments = (ceil, exclusive, layout, kind, False, False, algorithm)
    return op(x, [k] * rank, [stride] * rank, pads, *arguments)


@CASES.case(IMAGE, VOLUME)
def convolutions(paddle, x, volume):
    F = paddle.nn.functional
    w, grouped = weight(paddle, 4, 4, 3, 2), weight(paddle, 4, 2, 3, 3)
    depthwise, cube = weight(paddle, 4, 1, 3, 3), weight(paddle, 2, 2, 2, 3, 3)
    last = x.transpose([0, 2, 3, 1])
    doubled = [paddle.shape(x)[2] * 2, paddle.shape(x)[3] * 2]
    return {
        "conv2d": F.conv2d(x, w, weight(paddle, 4), (2, 1), (1, 2), (1, 2)),
        "uneven": F.conv2d(x, grouped, padding=[1, 0, 0, 2], groups=2),
        "same": F.conv2d(x, w, stride=2, padding="SAME"),
        "channels last": F.conv2d(last, w, padding="SAME", data_format="NHWC"),
        "depthwise": paddle._C_ops.depthwise_conv2d(
            x, depthwise, [1, 1], [1, 1], "EXPLICIT", 4, [2, 2], "NCHW"
        ),
        "transposed": F.conv2d_transpose(x, grouped, None, 2, 1, 1, groups=2),
        "transposed, uneven": F.conv2d_transpose(x, w, stride=2, padding=[1, 0, 0, 2]),
        "transposed, same": F.conv2d_transpose(x, w, stride=2, padding="SAME"),
        "transposed to a size": F.conv2d_transpose(x, grouped, None, 2, 1, output_size=doubled),
        "transposed, depthwise": F.conv2d_transpose(x, depthwise, stride=2, groups=4),
        "conv3d": F.conv3d(volume, cube, padding=[0, 1, 1, 1, 2, 0]),
        "conv3d_transpose": F.conv3d_transpose(volume, cube, stride=2, padding=1),
    }


@CASES.case(IMAGE, VOLUME)
def pooling(paddle, x, volume):
    F = paddle.nn.functional
    last = x.transpose([0, 2, 3, 1])
    return {
        "max": F.max_pool2d(x, 3, 2, 1),
        "max, ceil": F.max_pool2d(x, 3, 2, ceil_mode=True),
        "max, same": F.max_pool2d(x, 3, 2, "SAME"),
        "max, wide padding": F.max_pool2d(x, 3, 1, 2),
        "average": F.avg_pool2d(x, 3, 2, 1),
        "average, inclusive": F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        "average, uneven": F.avg_pool2d(x, 3, 1, [0, 1, 2, 1]),
        "average, same": F.avg_pool2d(x, 3, 2, "SAME", exclusive=False),
        "average, channels last": F.avg_pool2d(last, (2, 3), data_format="NHWC"),
        "adaptive to 1": F.adaptive_avg_pool2d(x, 1),
        "global max": paddle._C_ops.pool2d(
            x, [2, 2], [1, 1], [0, 0], False, True, "NCHW", "max", True, False, "EXPLICIT"
        ),
        "max 3-D": F.max_pool3d(volume, 2, 2, ceil_mode=True),
        "average 3-D": F.avg_pool3d(volume, 3, 1, [1, 0, 1, 1, 0, 2]),
    }


@CASES.case(dynamic_input(BATCH, 2, 7, 5), dynamic_input(BATCH, 2, 4, 5, 3))
def adaptive_pooling(paddle, x, volume):
    F = paddle.nn.functional
    return {
        "average": F.adaptive_avg_pool2d(x, (3, 2)),
        "max": F.adaptive_max_pool2d(x, (3, 2)),
        "average 3-D": F.adaptive_avg_pool3d(volume, 2),
        "max 3-D": F.adaptive_max_pool3d(volume, 2),
    }


@CASES.case(dynamic_input(BATCH, 2, 7, 5))
def pooling_indices(paddle, x):
    F = paddle.nn.functional
    values, indices = F.max_pool2d(x, 3, 2, 1, return_mask=True)
    adaptive = F.adaptive_max_pool2d(x, 3, return_mask=True)[1]
    return {"values": values, "indices": indices, "adaptive": adaptive}


@CASES.case(IMAGE, VOLUME)
def resizing(paddle, x, volume):
    F = paddle.nn.functional
    size, last = paddle.shape(x)[2:], x.transpose([0, 2, 3, 1])
    return {
        "nearest": F.interpolate(x, scale_factor=2),
        "nearest to a size": F.interpolate(x, (5, 16)),
        "nearest, aligned": resize(paddle, x, "nearest", (9, 5), corners=True),
        "nearest 3-D": F.interpolate(volume, scale_factor=2, data_format="NCDHW"),
        "bilinear": F.interpolate(x, scale_factor=(0.5, 1.5), mode="bilinear"),
        "bilinear to a shape": F.interpolate(x[:, :, :3, :4], size, mode="bilinear"),
        "bilinear to sizes": F.interpolate(x, [size[0] + 1, 4], None, "bilinear", True),
        "bilinear, mode 1": F.interpolate(x, (9, 4), mode="bilinear", align_mode=1),
        "bilinear by a tensor": F.interpolate(x, None, paddle.full([2], 2.0), "bilinear"),
        "bilinear, channels last": resize(paddle, last, "bilinear", (4, 9), layout="NHWC"),
        "bicubic": F.interpolate(x, scale_factor=2, mode="bicubic"),
        "grid_sample": F.grid_sample(x, paddle.tanh(last[:, :, :, :2]) * 1.2),
        "linear": F.interpolate(x[:, :, 0], [9], mode="linear", data_format="NCW"),
        "trilinear": F.interpolate(volume, (3, 6, 7), mode="trilinear", data_format="NCDHW"),
    }


@CASES.case(IMAGE)
def norms(paddle, x):
    F, ops = paddle.nn.functional, paddle._C_ops
    mean, variance, scale, bias = (weight(paddle, 4) for _ in range(4))
    last, patch = x.transpose([0, 2, 3, 1]), x[:, :, :2, :3]

    def batch_norm(x, layout, is_test=True, affine=(scale, bias)):
        flags = (is_test, 0.9, 1e-3, layout, not is_test, False)
        return ops.batch_norm(x, mean, variance, *affine, *flags)[0]

    return {
        "batch_norm": F.batch_norm(x, mean, variance, scale, bias),
        "batch_norm, channels last": batch_norm(last, "NHWC"),
        "batch_norm, global statistics": batch_norm(x, "NCHW", is_test=False),
        "batch_norm, plain": batch_norm(x[:, :, 0, 0], "NCHW", affine=(None, None)),
        "layer_norm": F.layer_norm(last, 4, scale, bias, 1e-3),
        "layer_norm of two axes": F.layer_norm(patch, [2, 3], weight(paddle, 6)),
        "group_norm": F.group_norm(x, 2, epsilon=1e-3, weight=scale, bias=bias),
        "group_norm, channels last": F.group_norm(last, 2, bias=bias, data_format="NHWC"),
        "instance_norm": F.instance_norm(x, weight=scale, bias=bias, eps=1e-3),
        "affine_channel": ops.affine_channel(x, scale, bias, "NCHW"),
        "affine_channel, channels last": ops.affine_channel(last, scale, bias, "NHWC"),
    }


@CASES.case(normal(2, 16, 3, 4), torch.tensor([[96, 120], [80, 64]], dtype=torch.int32))
def boxes(paddle, x, image_size):
    yolo_box, anchors = paddle.vision.ops.yolo_box, [10, 13, 60, 30]
    plain = yolo_box(x, image_size, anchors, 3, 0.4, 32)
    aware = yolo_box(x, image_size, anchors, 2, 0.4, 16, False, None, 1.2, True, 0.3)
    return dict(
        zip(("boxes", "scores", "aware boxes", "aware scores"), (*plain, *aware), strict=True)
    )


BOXES = torch.tensor([[1.0, 2, 9, 7], [-6, -1, 4, 20], [3, 3, 3.5, 3.2]])


@CASES.case(normal(2, 4, 6, 7), BOXES, torch.tensor([1, 2], dtype=torch.int32))
def regions(paddle, x, boxes, counts):
    roi_align = paddle.vision.ops.roi_align
    return {
        "roi_align": roi_align(x, boxes, counts, (2, 3), 0.5, 2),
        "roi_align, unaligned": roi_align(x, boxes, counts, 2, 1.0, 3, aligned=False),
    }


@CASES.case(normal(2, 4, 6, 7), normal(2, 24, 3, 7, seed=1), normal(2, 12, 3, 7, seed=2))
def deformable(paddle, x, offset, mask):
    convolve, w = paddle.vision.ops.deform_conv2d, weight(paddle, 6, 2, 3, 2)
    settings = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
    return {
        "modulated": convolve(x, offset, w, deformable_groups=2, mask=mask, **settings),
        "plain": convolve(x, offset[:, :12], w, **settings),
    }
