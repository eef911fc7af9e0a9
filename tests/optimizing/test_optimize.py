"""`poros.optimize` on small models: what is compiled, what stays, and that results are right."""

import threading
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import poros_py as poros
from poros_py import PorosError
from poros_py.optimizing.probing import CheckedIndices
from tests.optimizing.toys import AS_SEEN, CLOSE, Gated, parts, reason_for, saved


def test_the_children_of_python_run_as_engines(pair):
    model, fast = pair
    assert type(fast) is Gated and not hasattr(model, "poros")
    assert not any("forward" in vars(each) for each in model.modules())
    for x in (torch.randn(1, 2, 4), torch.randn(4, 100, 4)):
        assert_close(fast(x), model(x), **CLOSE)
    assert fast.labels(x) == model.labels(x)
    assert parts(fast) == {"body": 3, "usual": 3}
    report = fast.poros.report
    assert "x.max() < 50" in reason_for(fast, "") and "too small" in reason_for(fast, "norm")
    assert report.run == "agrees with the original's"
    assert report.parts[0].ranges == {"batch": (1, 4), "length": (2, 128)}
    assert report.to_dict()["parts"][0]["verified_calls"] == 1
    assert "body (Sequential)" in str(report)


def test_a_call_that_no_engine_serves_is_right_and_counted(pair):
    model, fast = pair
    for x in (torch.randn(9, 5, 4), torch.randn(4), torch.randn(0, 5, 4).sum(0, True) + 99):
        assert_close(fast(x), model(x), **CLOSE)
    report = fast.poros.report
    assert (report.engine_calls, report.pytorch_calls) == (1, 4)
    assert "size 9 on axis 0" in report.misses[0].reason
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(2, 5, 3))


def test_gradients_come_from_pytorch(pair):
    model, fast = pair
    x = torch.randn(2, 5, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x)[..., 0].sum(), x) for each in pair), **CLOSE)
    for each in (model, fast.requires_grad_()):
        each(x.detach())[..., 0].sum().backward()
    assert_close(fast.body[0].weight.grad, model.body[0].weight.grad, **CLOSE)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is nn.functional.linear else result


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


@pytest.mark.filterwarnings("ignore:.*(torch.jit.script|nested tensors)")
@torch.no_grad()
def test_what_an_engine_would_drop_comes_from_pytorch():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x))
    uses = [
        tangent,
        lambda m, x: torch.func.jacfwd(m)(x),
        lambda m, x: torch.vmap(m)(torch.stack([x, -x])),
        lambda m, x: m(x.as_subclass(Doubling)).as_subclass(torch.Tensor),
        lambda m, x: m(x.to_sparse()),
        lambda m, x: m(torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)).values(),
        lambda m, x: m(torch.nested.nested_tensor([x, x[:1]])).unbind(),
    ]
    for use in uses:
        assert_close(use(fast, x), use(model, x))
    assert_close(fast(x), model(x), **CLOSE)
    assert (fast.poros.report.engine_calls, fast.poros.report.pytorch_calls) == (1, len(uses))
    for use in uses[:4]:
        [left] = poros.optimize(model, partial(use, x=x)).poros.report.in_pytorch
        assert "forward-mode" in left.reason or "is a Doubling" in left.reason
    assert fast.to("meta")(x.to("meta")).shape == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": torch.relu}, "give an nn.Module"),
        ({"model": [nn.ReLU()]}, "give an nn.Module"),
        ({"model": nn.LazyLinear(2)}, "weights with no values"),
        ({"run": torch.ones(1)}, "give a function"),
        ({"run": lambda m: 1}, "called no module"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"inputs": ()}, "no option inputs"),
        ({"ranges": (1, 2)}, "give a dict"),
        ({"ranges": {"rows": (1, 2)}}, "ranges has 'rows'"),
        ({"ranges": {"batch": (3, 2)}}, r"give \(min, max\)"),
        ({"ranges": {"y": poros.Input(min=(1,), max=(2,))}}, "no module's forward takes"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(PorosError, match=message):
        poros.optimize(**{"model": Gated(), "run": lambda m: m(torch.ones(1, 4)), **arguments})


def test_an_optimized_model_is_not_optimized_again(first):
    with pytest.raises(PorosError, match="give the original"):
        poros.optimize(first[1], lambda m: None)


def test_a_refusal_by_compile_points_here():
    with pytest.raises(PorosError, match=r"poros\.optimize"):
        poros.compile(Gated(), (torch.randn(2, 4),))


def test_a_run_that_changes_the_weights_is_refused():
    with pytest.raises(PorosError, match=r"run changes the model \(weight has other values"):
        poros.optimize(nn.PReLU(), lambda m: m.weight.add_(1) * m(torch.ones(())), verify=False)


@pytest.mark.slow
def test_a_scripted_module_inside_an_eager_one():
    model, x = nn.Sequential(torch.jit.script(Gated().body), nn.Tanh()).eval(), torch.randn(2, 4)
    fast = poros.load(saved(poros.optimize(model, lambda m: m(x))), into=model)
    assert_close(fast(x := torch.randn(3, 4)), model(x), **CLOSE)
    fast.train()(x)
    assert parts(fast) == {"0": 1} and "training is True" in fast.poros.report.misses[0].reason


@pytest.mark.slow
def test_engines_serve_only_under_the_autocast_of_the_run():
    model, x = Gated().body, torch.randn(2, 4)
    run = torch.autocast("cpu", torch.bfloat16)(lambda m: m(x))
    fast = poros.optimize(model, run)
    assert_close(run(fast), run(model), atol=3e-2, rtol=3e-2)
    assert_close(fast(x), model(x))
    assert (fast.poros.report.engine_calls, fast.poros.report.pytorch_calls) == (1, 1)


class Resizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 2, 3)

    def forward(self, images):
        return self.backbone(torch.cat([nn.functional.interpolate(x[None], 8) for x in images]))


def test_a_list_of_images_may_change_in_number_and_size():
    model, seen = Resizing(), [torch.rand(3, 9, 12)]
    fast = poros.optimize(model, lambda m: m(seen))
    other = [torch.rand(3, 20, 7), torch.rand(3, 5, 5)]
    assert_close(fast(other), model(other), **CLOSE)
    assert parts(fast) == {"backbone": 1}


@pytest.mark.slow
def test_a_list_of_image_sizes_is_not_compiled_in():
    class Heads(nn.Sequential):
        def forward(self, x, sizes):
            return [super(Heads, self).forward(x).clamp(0, width) for _, width in sizes]

    model, x = Heads(nn.Linear(4, 4)), torch.randn(2, 4) * 9
    fast = poros.optimize(model, lambda m: m(x, [(3, 5)]), ranges=AS_SEEN)
    assert_close(fast(x, [(4, 1), (2, 2)]), model(x, [(4, 1), (2, 2)]), **CLOSE)
    assert parts(fast) == {"0": 2}


def test_hooks_go_on_running():
    model, shapes, x = nn.Sequential(Gated().body, nn.Tanh()), [], torch.randn(2, 4)
    model[0].register_forward_hook(lambda *call: shapes.append(call[2].shape) or call[2] * 2)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN)
    shapes.clear()
    assert_close(fast(x), model(x), **CLOSE)
    assert shapes == [(2, 8)] * 2 and parts(fast) == {"0": 1}
    assert "0 has a hook" in reason_for(fast, "")


class Pipeline:
    """Draws noise and takes it away in steps, with a counter, a lock and an array for a result."""

    def __init__(self):
        self.nets, self.lock, self.runs = {"denoiser": Denoiser().eval()}, threading.Lock(), 0

    def __call__(self, steps, batch=2):
        self.runs += 1
        x = torch.randn(batch, 4)
        for step in reversed(range(steps)):
            x = x - self.nets["denoiser"](x, step=step)["noise"] / steps
        return x.numpy()


class Denoiser(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, step):
        return {"noise": super().forward(x + step / 10).tanh()}


@torch.no_grad()
def test_a_pipeline():
    pipeline, state = Pipeline(), torch.get_rng_state()
    fast = poros.optimize(pipeline, lambda p: p(4))
    assert torch.get_rng_state().equal(state) and pipeline.runs == fast.runs == 0
    for each in (fast, poros.load(saved(fast), into=pipeline)):
        results = [(torch.manual_seed(1), x(9, batch=3))[1] for x in (each, pipeline)]
        numpy.testing.assert_allclose(*results, atol=1e-4)
        assert parts(each) == {"nets.denoiser": 9}


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))


class Summing(Keeps):
    def forward(self, x):
        return self.total.add_(self.layer(x).sum(0)) * 2


class Noting(Keeps):
    def forward(self, x):
        self.rows = len(x)
        return self.layer(x)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Summing, "keeps state"), (Noting, "each call sets its rows")]
)
@pytest.mark.slow
@torch.no_grad()
def test_what_a_module_keeps_stays_in_python(kind, reason):
    model, x = kind(), torch.randn(2, 4)
    model(x)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN)
    for x in (torch.randn(n, 4) for n in (2, 7, 2)):
        assert_close(fast(x), model(x), **CLOSE)
        assert getattr(fast, "rows", None) == getattr(model, "rows", None)
    assert reason in reason_for(fast, "") and parts(fast) == {"layer": 2}


@pytest.mark.parametrize(
    "read",
    [
        lambda table, index: nn.functional.embedding(index, table),
        lambda table, index: table[:, index],
        lambda table, index: table[torch.ones(3, dtype=torch.bool), index],
        lambda table, index: table.gather(1, index[None]),
        lambda table, index: table.index_copy_(0, index, table[:1].clone()),
    ],
)
def test_a_probe_never_gives_a_kernel_a_bad_index(read):
    with CheckedIndices():
        read(torch.ones(3, 3), torch.tensor([2]))
        with pytest.raises(IndexError, match="an index of aten"):
            read(torch.ones(3, 3), torch.tensor([3]))


def test_a_module_that_takes_a_packed_sequence_stays_in_pytorch():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 4), nn.Linear(4, 2)

        def forward(self, x, lengths):
            packed = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths.tolist()))[0]
            return self.head(nn.utils.rnn.pad_packed_sequence(packed)[0]) if x.any() else x

    calls = [(torch.randn(n, n - 2, 4), torch.arange(n, 2, -1)) for n in (4, 5)]
    fast = poros.optimize(Tagger().eval(), lambda m: [m(*each) for each in calls])
    reasons = {each.module: each.reason for each in fast.poros.report.in_pytorch}
    assert reasons["lstm"].startswith("its arguments cannot be given ranges")
