"""Saving, loading and copying an optimized model."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py import PorosError
from tests.optimizing.toys import CHANGES, CLOSE, Gated, parts, saved


def test_a_file_a_pickle_and_an_export_give_the_same(pair, tmp_path):
    model, fast = pair
    fast.poros.save(tmp_path / "model.poros")
    x = torch.randn(3, 7, 4)
    for other in (
        poros.load(tmp_path / "model.poros", into=model),
        pickle.loads(pickle.dumps(fast)),
    ):
        assert type(other) is Gated and not hasattr(model, "poros")
        assert_close(other(x), model(x), **CLOSE)
        assert parts(other) == {"body": 1, "usual": 1}
        assert other.poros.report.in_pytorch == fast.poros.report.in_pytorch
    assert_close(torch.export.export(fast.body, (x,)).module()(x), model.body(x))


@pytest.mark.parametrize("reason", CHANGES)
def test_a_file_is_refused_for_a_changed_model(first, reason):
    CHANGES[reason](model := copy.deepcopy(first[0]))
    with pytest.raises(PorosError, match="another model or other weights") as error:
        poros.load(saved(first[1]), into=model)
    assert reason in str(error.value)


def test_other_files_and_models_are_refused(first, tmp_path):
    model, fast = first
    with pytest.raises(PorosError, match="the model is Linear, not Gated"):
        poros.load(saved(fast), into=nn.Linear(2, 2))
    with pytest.raises(PorosError, match="into=model"):
        poros.load(saved(fast))
    with pytest.raises(PorosError, match="damaged"):
        poros.load(io.BytesIO(saved(fast).read()[:-1]), into=model)
    with pytest.raises(PorosError, match="cannot be read"):
        poros.load(tmp_path / "none", into=model)
    poros.compile(nn.Identity(), (torch.ones(1),)).save(tmp_path / "plain")
    with pytest.raises(PorosError, match="without into="):
        poros.load(tmp_path / "plain", into=model)
