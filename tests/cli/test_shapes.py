import numpy
import pytest
import torch

from poros_py import PorosError
from poros_py.cli.shapes import parse_input, split_name


@pytest.mark.parametrize(
    "text",
    [
        "1x3x224",
        "1X3X224",
        "1,3,224",
        "1 3 224",
        "1*3*224",
        " 1 x 3 x 224 ",
        "1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}224",
        "(1, 3, 224)",
        "[1, 3, 224,]",
        "float32[1, 3, 224]",
        "1x3x224:f32",
        "FP32:1x3x224",
        "(1,3,224)@torch.float32",
        "1x3x224 float",
    ],
)
def test_a_shape_is_read_however_it_is_typed(text):
    spec = parse_input(text)
    assert (spec.min, spec.max, spec.dtype) == ((1, 3, 224), (1, 3, 224), torch.float32)


@pytest.mark.parametrize("text", ["1..8x3x4..5..6", "1-8,3,4-5-6", "[1 .. 8, 3, 4:5:6]"])
def test_ranges(text):
    spec = parse_input(text)
    assert (spec.min, spec.opt, spec.max) == ((1, 3, 4), (8, 3, 5), (8, 3, 6))


@pytest.mark.parametrize(
    ("text", "shape", "dtype"),
    [
        ("2x5:int64", (2, 5), torch.int64),
        ("int64:5", (5,), torch.int64),
        ("i32 2x5", (2, 5), torch.int32),
        ("long[5]", (5,), torch.int64),
        ("bf16[]", (), torch.bfloat16),
        ("bool(2,)", (2,), torch.bool),
        ("7", (7,), torch.float16),
    ],
)
def test_a_dtype_in_the_text_wins_over_the_declared_one(text, shape, dtype):
    spec = parse_input(text, declared=torch.float16)
    assert (spec.max, spec.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no shape"),
        ("int64", "is no shape"),
        ("1xx3", "is no shape"),
        ("-1x3", "is no shape"),
        ("2 -1 3", "is no shape"),
        ("2,-1,3", "is no shape"),
        ("?x3", "is no shape"),
        ("1.5x3", "is no shape"),
        ("1..2..3..4", "is no shape"),
        ("9" * 5000, "is no shape"),
        ("2x3:relu", "neither a size nor a dtype"),
        ("batch,3", "neither a size nor a dtype"),
        ("8..2x3", "min is above max on axis 0"),
        ("3x1..9..4", "opt must lie between"),
        ("100000x100000", "TensorRT's limit"),
        ("absent.npy", "cannot be read"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text_is_refused_with_its_cause(text, message):
    with pytest.raises(PorosError, match=message):
        parse_input(text)


def test_names():
    assert split_name("attention_mask = 2x3") == ("attention_mask", " 2x3")
    assert split_name("2x3") == (None, "2x3")


def test_a_saved_array_gives_its_values():
    numpy.save("seed=1.npy", numpy.arange(6).reshape(2, 3).T)
    name, text = split_name("seed=1.npy")
    assert name is None
    assert parse_input(text).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_an_array_of_objects_is_not_unpickled():
    numpy.save("objects.npy", numpy.array([{}]))
    with pytest.raises(PorosError, match="save numbers with"):
        parse_input("objects.npy")
