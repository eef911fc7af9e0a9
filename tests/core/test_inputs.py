import numpy
import pytest
import torch

from poros_py import Input, PorosError


def test_names_may_be_listed():
    assert Input(min=(1, 3, 1), max=(4, 3, 9), names=["n", None, "t"]).names == {0: "n", 2: "t"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max": (10**9, 3)}, "3,000,000,000 elements, and TensorRT's limit"),
        ({"max": (2**63, 3)}, "TensorRT's limit"),
        ({"names": ["batch"]}, "for each of the 2 axes"),
        ({"names": "nc"}, "map axes to names"),
        ({"names": {"batch": 0}}, "map axes to names"),
        ({"example": numpy.ones((2, 3))}, "example is a ndarray"),
        ({"example": torch.ones(0, 3), "opt": (2, 3)}, "example is empty"),
    ],
)
def test_what_is_refused(arguments, message):
    with pytest.raises(PorosError, match=message):
        Input(**{"min": (1, 3), "max": (4, 3), **arguments})
