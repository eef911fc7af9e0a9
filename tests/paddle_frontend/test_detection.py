"""The detection ops whose sizes depend on data, alone and at the end of a small detector."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import poros_py as poros
from graphs.paddle import detection
from graphs.paddle.samples import dynamic_input, normal, weight
from poros_py.frontends.paddle import custom_ops, load_paddle
from poros_py.frontends.paddle.custom_ops.intercepting import INTERCEPTOR
from poros_py.testing.paddle import PaddleCase, assert_matches_paddle, record
from poros_py.verification.comparison import Tolerance, mismatches
from poros_py.verification.detections import Detections, in_order_of

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
IMAGES = dynamic_input((2, 2, 3), 3, (8, 16, 24), 16)


def small_detector(paddle, image):
    maps = paddle.nn.functional.conv2d(image, weight(paddle, 7, 3, 2, 2), stride=2)
    priors, variances = paddle.vision.ops.prior_box(maps, image, [6.0])
    rows = maps.flatten(2).transpose([0, 2, 1])
    boxes = paddle.vision.ops.box_coder(
        priors.reshape([-1, 4]), variances.reshape([-1, 4]), rows[..., :4], "decode_center_size"
    )
    scores = paddle.nn.functional.softmax(rows[..., 4:]).transpose([0, 2, 1])
    found, _, counts = detection.multiclass_nms(paddle, boxes, scores, each=-1, total=-1)
    return {"boxes": found, "counts": counts}


DETECTOR = PaddleCase("small-detector", small_detector, (IMAGES,))


@pytest.fixture(scope="module")
def detector():
    return poros.compile(record(DETECTOR).model, DETECTOR.inputs, precision="fp32")


def test_all_before_nms_is_one_engine(detector):
    assert_matches_paddle(detector, record(DETECTOR), **TOLERANCE)
    assert len(detector.report.engines) == 1
    assert len(detector.report.fallbacks) == 1
    assert "multiclass_nms" in detector.report.fallbacks[0].op


@pytest.mark.slow
def test_a_saved_detector_loads_without_paddle_or_torchvision(detector, tmp_path):
    run = record(DETECTOR).runs[-1]
    detector.save(tmp_path / "m.poros")
    torch.save((run.inputs, tuple(run.outputs.values())), tmp_path / "run.pt")
    script = """if True:
        import sys
        sys.modules.update(paddle=None, torchvision=None)
        import torch, poros_py
        inputs, outputs = torch.load(sys.argv[1] + "/run.pt")
        results = poros_py.load(sys.argv[1] + "/m.poros")(*inputs)
        torch.testing.assert_close(results, outputs, rtol=1e-5, atol=1e-5, check_device=False)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_the_schemas_stay_as_saved_files_hold_them():
    kinds = {"Tensor": "T", "Optional[Tensor]": "?", "int": "i", "float": "f", "bool": "b"}
    wanted = {
        "nms": "Tf",
        "multiclass_nms": "TT?fiifbfi",
        "matrix_nms": "TTfiifbfib",
        "generate_proposals": "TTTTTiifffb",
        "roi_align": "TTTiifib",
    }
    for name, letters in wanted.items():
        arguments = getattr(torch.ops.poros, name).default._schema.arguments
        assert "".join(kinds[str(each.type)] for each in arguments) == letters


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.__name__)
        return op(*args, **kwargs or {})


def test_nms_does_no_work_for_each_box_or_class():
    ops = []

    def count(function, arguments):
        with Counting() as counting:
            results = function(*arguments)
        ops.append(counting.ops)
        return results

    token = INTERCEPTOR.set(count)
    boxes, scores = detection.boxes(1, 3000, span=200), detection.uniform(1, 40, 3000, seed=3)
    found, *_ = torch.ops.poros.multiclass_nms(
        boxes, scores, None, 0.1, 1000, 300, 0.5, True, 1, -1
    )
    INTERCEPTOR.reset(token)
    assert len(found) == 300
    assert 50 < len(ops[0]) < 250
    assert sum(op.startswith(("_local_scalar", "nonzero", "equal")) for op in ops[0]) <= 4


def test_matrix_nms_in_pieces_matches_paddle(monkeypatch):
    monkeypatch.setattr(custom_ops.nms, "MAX_PAIRS", 700)
    recording = record(detection.matrix_nms)
    assert_matches_paddle(load_paddle(recording.model).traceable, recording, **TOLERANCE)


def test_nms_in_small_blocks_matches_paddle(monkeypatch):
    monkeypatch.setattr(custom_ops.suppression, "_BLOCK_LIMITS", (7, 7))
    for case in detection.SIZED_BY_DATA:
        if case is not detection.nms3_over_several_blocks:
            recording = record(case)
            assert_matches_paddle(load_paddle(recording.model).traceable, recording, **TOLERANCE)


def test_polygons_are_refused():
    inputs = (normal(1, 5, 8), normal(1, 2, 5))
    case = PaddleCase("nms3-polygons", lambda p, *x: detection.multiclass_nms(p, *x)[0], inputs)
    with pytest.raises(poros.PorosError, match="polygons; export the model without NMS"):
        poros.compile(record(case).model, inputs)


def test_verification_compares_what_nms_is_given():
    boxes, scores = detection.boxes(1, 30), torch.full((1, 2, 30), 0.5)

    def run(scores):
        return torch.ops.poros.multiclass_nms(boxes, scores, None, 0.5, -1, -1, 0.5, True, 1, -1)

    detections, tolerance = Detections("Paddle"), Tolerance(max_error=1e-3)
    expected = detections.expected(lambda: run(scores))
    assert len(run(scores + 1e-6)[0]) > len(run(scores)[0])
    assert not list(mismatches(detections.actual(lambda: run(scores + 1e-6)), expected, tolerance))
    (found,) = mismatches(detections.actual(lambda: run(scores - 0.1)), expected, tolerance)
    assert "operands of NMS" in found


def test_only_rows_that_nearly_tie_may_change_places():
    scores = torch.tensor([0.9, 0.80001, 0.8, 0.3])[:, None]
    rows, ids = torch.cat([torch.ones(4, 1), scores, detection.boxes(4)], 1), torch.arange(4)
    tied, apart = [0, 2, 1, 3], [1, 0, 2, 3]
    assert in_order_of((rows[tied], ids[tied]), (rows, ids))[1].tolist() == [0, 1, 2, 3]
    assert in_order_of((rows[apart], ids[apart]), (rows, ids))[1].tolist() == apart
    parted = rows[tied]
    parted[1:3, 1] += torch.tensor([5e-4, -5e-4])  # Rounding has parted what the source ties.
    assert in_order_of((parted, ids[tied]), (rows, ids))[1].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_detector_passes_verification_in_fp16():
    run = record(DETECTOR).runs[-1]
    compiled = poros.compile(record(DETECTOR).model, tuple(run.inputs), precision="fp16")
    assert (len(compiled.report.fallbacks), compiled.report.kept_in_float32) == (1, [])
    counts = compiled(*run.inputs)[1].cpu()
    assert (counts - run.outputs["counts"]).abs().max() <= 2
