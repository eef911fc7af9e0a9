"""`poros.optimize` on small models: what is compiled, what stays, and that results are right."""

import copy
import io
import pickle
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poros_py as poros
from poros_py import PorosError
from poros_py.optimizing import checking, digests, parking
from poros_py.optimizing.probing import CheckedIndices
from poros_py.optimizing.writes import WriteWatch

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
AS_SEEN = {"batch": (2, 2)}


class Gated(nn.Module):
    """Python chooses its head by a tensor's values."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.1))
        self.usual, self.rare, self.norm = nn.Linear(8, 3), nn.Linear(8, 3), nn.LayerNorm(3)

    def forward(self, x):
        hidden = self.body(x)
        return self.norm(self.usual(hidden) if x.max() < 50 else self.rare(hidden))

    def labels(self, x):
        return self(x).argmax(-1).tolist()


class Around(nn.Module):
    """Holds one part, and cannot be captured itself."""

    def __init__(self, inner, then=lambda inner, y: y):
        super().__init__()
        self.inner, self.then = inner, then

    def forward(self, x):
        return self.then(self.inner, self.inner(torch.from_numpy(x.numpy())))


def parts(fast):
    return {each.module: each.calls for each in fast.poros.report.parts}


def reason_for(fast, path):
    return next(each.reason for each in fast.poros.report.in_pytorch if each.module == path)


def saved(fast):
    fast.poros.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.fixture(scope="module")
def first():
    torch.manual_seed(0)
    model, x = Gated().eval(), torch.randn(2, 5, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "TIMED_ON", ())
        return model, poros.optimize(model, lambda m: m(x))


@pytest.fixture
def pair(first):
    """The model and its optimized copy, to be changed at will."""
    return copy.deepcopy(first)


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


CHANGES = {
    "0.weight has other values": lambda m: m.body[0].weight.detach().mul_(2),
    "0.bias has other values": lambda m: setattr(m.body[0].bias, "data", torch.ones(8)),
    "negative_slope is 0.5, not 0.1": lambda m: setattr(m.body[1], "negative_slope", 0.5),
    "1 is Tanh, not LeakyReLU": lambda m: m.body.__setitem__(1, nn.Tanh()),
    "2 is Tanh, not missing": lambda m: m.body.append(nn.Tanh()),
    "0 has a hook": lambda m: m.body[0].register_forward_hook(lambda *call: call[2] + 1),
    "1.forward is": lambda m: setattr(m.body[1], "forward", torch.sin),
    "training is True": lambda m: m.train(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_the_copy_takes_effect(pair, reason):
    model, fast = pair
    before = model(x := torch.randn(2, 5, 4))
    assert_close(fast(x), before, **CLOSE)
    CHANGES[reason](fast)
    assert_close(model(x), before, atol=0, rtol=0)
    CHANGES[reason](model)
    assert_close(fast(x), model(x), **CLOSE)
    assert reason in fast.poros.report.misses[0].reason


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()


WRITES = {
    "data": lambda weight: weight.data.mul_(2),
    "a view's data": lambda weight: weight.detach()[1].data.fill_(3),
    "other strides": lambda weight: setattr(weight, "data", weight.as_strided((8, 4), (1, 8))),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "a fused optimizer": fused_step,
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("is_parked", [False, True])
@torch.no_grad()
def test_a_write_that_no_version_counts_is_seen(pair, way, is_parked, device, monkeypatch):
    model, fast = (each.to(device) for each in pair)
    if is_parked:
        monkeypatch.setattr(parking, "DEVICE_TYPES", (device,))
        monkeypatch.setattr(parking, "MIN_BYTES", 64)
        parking.park(fast.body)
    x = torch.randn(2, 5, 4).to(device)
    assert_close(fast(x), model(x), **CLOSE)
    assert parts(fast)["body"] == 1
    for each in (model, fast):
        WRITES[way](each.body[0].weight)
    assert_close(fast(x), model(x), **CLOSE)
    assert "0.weight has other values" in fast.poros.report.misses[0].reason


@pytest.mark.parametrize(
    "lend",
    [
        lambda weight: weight.data,
        lambda weight: weight.detach().numpy(),
        lambda weight: weight.share_memory_().data,
    ],
)
def test_a_write_through_what_was_lent_before_the_last_call_is_seen(pair, lend):
    model, fast = pair
    x, lent = torch.randn(2, 5, 4), [lend(each.body[0].weight) for each in pair]
    for factor, calls in ((1, 1), (2, 1), (0.5, 2), (3, 2)):
        for each in lent:
            each *= factor
        assert_close(fast(x), model(x), **CLOSE)
        assert parts(fast)["body"] == calls


def test_each_watch_of_a_tied_weight_sees_a_write():
    weight = torch.ones(4)
    first, second = WriteWatch([weight]), WriteWatch([weight[1:]])
    assert first.is_quiet() and second.is_quiet()
    weight.data.zero_()
    assert WriteWatch([weight]).is_quiet() and not second.is_quiet()


def test_weights_that_are_only_read_are_not_hashed_again(pair, device, monkeypatch):
    fast, x = pair[1].to(device), torch.randn(2, 5, 4).to(device)
    fast(x)
    monkeypatch.setattr(digests, "hashlib", None)
    fast(x.repeat(9, 1, 1)), fast.state_dict(), fast(x)
    assert parts(fast)["body"] == 2


def test_engines_serve_again_when_a_change_is_undone(pair):
    model, fast = pair
    x = torch.randn(2, 5, 4)
    assert fast.double()(x.double()).dtype == torch.float64
    fast.float().load_state_dict(model.state_dict())
    assert_close(fast(x), model(x), **CLOSE)
    assert parts(fast) == {"body": 1, "usual": 1}


def test_gradients_come_from_pytorch(pair):
    model, fast = pair
    x = torch.randn(2, 5, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x)[..., 0].sum(), x) for each in pair), **CLOSE)
    for each in (model, fast.requires_grad_()):
        each(x.detach())[..., 0].sum().backward()
    assert_close(fast.body[0].weight.grad, model.body[0].weight.grad, **CLOSE)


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


def test_a_part_that_is_wrong_on_a_later_call_is_left_out(monkeypatch):
    """Verification by `compile` has only the first call's values."""
    original = poros.CompiledModel.forward
    monkeypatch.setattr(
        poros.CompiledModel, "forward", lambda self, x: original(self, x.clamp(max=20))
    )
    model, x = nn.Linear(4, 2), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: [m(x), m(x + 40)][0], ranges=AS_SEEN)
    assert "differs on a real call" in reason_for(fast, "") and not parts(fast)


def test_a_part_whose_rounding_spoils_the_run_is_left_out():
    model, x = Around(nn.Linear(4, 64), lambda _, y: (y * 1e5).sin()), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="fp16")
    assert "with it the run differs" in reason_for(fast, "inner")
    assert_close(fast(x), model(x))


@pytest.mark.slow
def test_auto_goes_back_to_the_models_precision():
    model, x = Around(nn.Linear(4, 64), lambda _, y: (y * 1e3).sin()), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="auto")
    assert [each.report.precision for each in fast.poros.report.parts] == [None]
    assert_close(fast(x), model(x), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_near_tie_is_reported(caplog):
    model, x = Around(nn.Linear(4, 4096), lambda _, y: y.argsort(stable=True)), torch.randn(2, 4)
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN, precision="fp16")
    assert "near tie" in fast.poros.report.run and "near tie" in caplog.text and parts(fast)


@pytest.mark.slow
def test_a_run_that_differs_each_time_is_said_to():
    x, generator = torch.randn(2, 4), torch.Generator()
    fast = poros.optimize(
        nn.Linear(4, 2), lambda m: [m(x), torch.rand(2, generator=generator)], ranges=AS_SEEN
    )
    assert "but for result[1], which differs each time" in fast.poros.report.run


def test_a_part_that_is_no_faster_is_left_out(monkeypatch):
    """On the host's tensors, no engine of one small layer beats PyTorch."""
    monkeypatch.setattr(checking, "TIMED_ON", ("cpu", "cuda"))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    fast = poros.optimize(nn.Linear(4, 2), lambda m: m(torch.ones(2, 4)), ranges=AS_SEEN)
    assert "ms and PyTorch" in reason_for(fast, "") and not parts(fast)


def test_parts_are_timed_and_weights_parked_on_a_gpu(device, monkeypatch):
    if device != "cuda":
        pytest.skip("needs a GPU")
    monkeypatch.setattr(checking, "TIMED_ON", ("cuda",))
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(40))).half().cuda()
    x, large = (torch.randn(n, 512).half().cuda() for n in (2, 99))
    fast = poros.optimize(model, lambda m: m(x), ranges=AS_SEEN)
    assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)
    (part,) = fast.poros.report.parts
    assert part.milliseconds < part.pytorch_milliseconds and part.calls == 1
    assert fast.poros.report.parked_bytes == 40 * 512 * 512 * 2
    assert_close(fast(large), model(large))
    assert not fast.poros.report.parked_bytes


def test_parked_weights_come_back_when_they_are_used(first, monkeypatch):
    monkeypatch.setattr(parking, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(parking, "MIN_BYTES", 64)
    model, file, x = first[0], saved(first[1]).read(), torch.randn(2, 5, 4)
    uses = [
        lambda m: m(x.repeat(9, 1, 1)),
        lambda m: [each + 0 for each in m.parameters()],
        lambda m: m.state_dict(),
        lambda m: copy.deepcopy(m).state_dict(),
        lambda m: pickle.loads(pickle.dumps(m)).state_dict(),
        lambda m: m.double().float().state_dict(),
    ]
    fast = poros.load(io.BytesIO(file), into=model)
    for calls, use in enumerate(uses, 1):
        weight = fast.body[0].weight
        assert_close(fast(x), model(x), **CLOSE)
        assert (weight.shape, weight.dtype, weight.device) == ((8, 4), x.dtype, x.device)
        assert fast.poros.report.parked_bytes == (32 + 24) * 4
        assert parts(fast) == {"body": calls, "usual": calls}
        with torch.inference_mode(calls == 1):
            assert_close(use(fast), use(model), atol=0, rtol=0)
        assert type(weight) is nn.Parameter and not fast.poros.report.parked_bytes
        parking.park(fast.body), parking.park(fast.usual)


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
