import collections
import copy
import logging
import pickle

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py import options
from poros_py.testing import assert_matches, check

Pair = collections.namedtuple("Pair", "low high")


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        nn.init.normal_(self.norm.running_mean)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
        self.eval()

    def forward(self, image):
        return torch.relu_(self.norm(self.conv(image))).flatten(1)


RANGE = poros.Input(min=(1, 3, 5, 5), opt=(2, 3, 8, 8), max=(4, 3, 12, 12))
AUTO = {0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}


def exported(model, x, _):
    return torch.export.export(model, (x,), dynamic_shapes=(AUTO,))


def pt2_file(model, x, folder):
    torch.export.save(exported(model, x, folder), folder / "a model.pt2")
    return folder / "a model.pt2"


def pt_file(model, x, folder):
    torch.jit.script(model).save(str(folder / "a model.pt"))
    return str(folder / "a model.pt")


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda model, x, _: model, id="module"),
        pytest.param(lambda model, x, _: lambda image: model(image), id="function"),
        pytest.param(lambda model, x, _: model.forward, id="method"),
        pytest.param(lambda model, x, _: torch.jit.script(model), id="scripted"),
        pytest.param(lambda model, x, _: torch.jit.trace(model, x), id="traced"),
        exported,
        pt2_file,
        pt_file,
    ],
)
def test_every_form_of_a_model(form, tmp_path):
    model = Small()
    compiled = check(form(model, torch.randn(2, 3, 8, 8), tmp_path), (RANGE,))
    x = torch.randn(3, 3, 7, 11)
    assert_matches(compiled(x), model(x))
    assert len(compiled.report.engines) == 1


def test_an_exported_program_brings_its_own_examples():
    class Scaled(nn.Module):
        def forward(self, x, *, by):
            return {"y": x * by}

    x, by = torch.randn(2, 3), torch.randn(3)
    compiled = check(torch.export.export(Scaled(), (x,), {"by": by}))
    assert_matches(compiled(x + 1, by=by), {"y": (x + 1) * by})


def test_keywords_and_nests_in_and_out():
    def model(x, extras, scale=2.0, *, shift, mode="add"):
        total = x * scale + extras["a"] + extras["b"][1] + shift
        return {"pair": Pair(total.amin(), total.amax()), "rest": [total, None, mode, 3]}

    x, shift = torch.randn(2, 3), torch.randn(3)
    extras = {"a": torch.randn(2, 3), "b": [None, torch.randn(1)]}
    compiled = check(model, (x, extras), kwargs={"shift": shift, "scale": 0.5})
    reordered = {"b": extras["b"], "a": -extras["a"]}
    result = compiled(shift=shift, extras=reordered, scale=0.5, x=x)
    assert_matches(result, model(x, reordered, 0.5, shift=shift))
    assert isinstance(result["pair"], Pair)


def test_the_users_model_is_never_modified():
    class Busy(Small):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, image):
            self.calls += 1
            self.seen.append(image.shape)
            self.total += image.mean()
            return super().forward(image) + self.total

    model = Busy().train()
    before = copy.deepcopy(model.state_dict())
    compiled = poros.compile(model, (torch.randn(2, 3, 6, 6),), precision="fp16")
    compiled(torch.randn(2, 3, 6, 6))
    assert_matches(model.state_dict(), before, atol=0)
    assert (model.calls, model.seen, model.training) == (0, [], True)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_later_changes_to_the_model_do_not_reach_the_compiled_one():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    expected = model(x).detach()
    compiled = poros.compile(model, (x,))
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    assert_matches(compiled(x), expected)


def test_compiling_leaves_the_random_generator_alone():
    x = torch.randn(2, 3)
    state = torch.get_rng_state()
    poros.compile(lambda x: x + torch.rand_like(x), (poros.Input(min=(1, 3), max=x.shape),))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_model_can_be_copied(duplicate, opaque):
    model = Small()
    compiled = duplicate(poros.compile(lambda x: opaque(model(x)), (RANGE,)))
    x = torch.randn(3, 3, 6, 9)
    assert_matches(compiled(x), opaque(model(x).detach()))


def test_auto_without_a_gpu_simulates_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv(options.EXECUTOR_VARIABLE, raising=False)
    options._say_simulated.cache_clear()
    with caplog.at_level(logging.WARNING, "poros_py"):
        reports = [poros.compile(torch.relu, (torch.randn(3),)).report for _ in range(2)]
    assert caplog.text.count("simulated") == 1
    assert reports[0].executor == "simulator"
    assert "simulated" in str(reports[0])
    assert reports[0].engines[0].plan_bytes > 0
