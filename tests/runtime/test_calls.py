import concurrent.futures

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.graph.torch_private import true_float32, without_cudnn
from poros_py.runtime import gpu
from poros_py.testing import assert_matches, check

RANGE = poros.Input(min=(1, 4, 6, 6), opt=(2, 4, 8, 8), max=(4, 4, 12, 12))


@pytest.fixture(scope="module")
def pair(poros_device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Tanh()).requires_grad_(False)
    model.to(poros_device)
    return check(model, (RANGE,)), model


def test_inputs_of_any_layout(pair, poros_device):
    compiled, model = pair
    x = torch.randn(2, 4, 8, 16, device=poros_device)
    unaligned = x.flatten()[1:513].view(2, 4, 8, 8)
    channels_last = x[..., :8].contiguous(memory_format=torch.channels_last)
    broadcast = x[:1, ..., :8].expand(3, -1, -1, -1)
    for each in (x[..., ::2], x[..., :9].transpose(2, 3), broadcast, unaligned, channels_last):
        assert_matches(compiled(each), model(each))


def test_outputs_belong_to_the_caller(pair, poros_device):
    compiled, model = pair
    inputs = [torch.randn(n % 2 + 1, 4, 8, 8, device=poros_device) for n in range(6)]
    results = [compiled(x) for x in inputs]
    assert_matches(results, [model(x) for x in inputs])
    assert all(result.device == inputs[0].device for result in results)


def test_gradients_and_inference_mode_are_no_obstacle(pair, poros_device):
    compiled, model = pair
    x = torch.randn(2, 4, 8, 8, device=poros_device, requires_grad=True)
    assert not compiled(x).requires_grad
    with torch.inference_mode():
        assert_matches(compiled(x * 1), model(x))
        assert_matches(check(model, (x * 1,))(x), model(x))


@pytest.mark.parametrize("trace", [torch.jit.trace, torch.export.export, poros.compile])
def test_a_trace_of_engines_is_refused(pair, poros_device, trace):
    compiled, model = pair
    x = torch.randn(2, 4, 8, 8, device=poros_device)
    with pytest.raises(poros.PorosError, match="compiled already"):
        trace(nn.Sequential(compiled, nn.ReLU()), (x,))
    assert_matches(compiled(x), model(x))


def test_optimize_and_torch_compile_work_around_a_compiled_model(pair, poros_device):
    compiled, model = pair
    x, head = torch.randn(2, 4, 8, 8, device=poros_device), nn.Linear(6, 3).to(poros_device)
    whole = nn.Sequential(compiled, head.requires_grad_(False)).eval()
    seen = []

    def noting(module, examples):
        seen.extend(node.target for node in module.graph.nodes if node.op.startswith("call"))
        return module

    def outer(x):
        return whole(x.neg())

    assert_matches(poros.optimize(whole, lambda m: m(x))(-x), head(model(-x)))
    assert_matches(torch.compile(outer, backend=noting)(x), head(model(-x)))
    assert "neg" in seen and set(seen) <= {"neg", nn.functional.linear}


def test_load_state_dict_warns_that_it_leaves_the_weights(pair, caplog):
    compiled, model = pair
    whole, source = (nn.Sequential(each, nn.PReLU()) for each in (compiled, model))
    whole.load_state_dict(whole.state_dict())
    assert "load_weights" not in caplog.text
    whole.load_state_dict(source.state_dict(), strict=False)
    assert "use its load_weights" in caplog.text


def test_many_threads(pair, poros_device):
    compiled, model = pair
    inputs = [torch.randn(n % 4 + 1, 4, 6 + n % 7, 8, device=poros_device) for n in range(64)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(compiled, inputs)), [model(x) for x in inputs])


@pytest.mark.poros_gpu
def test_calls_of_other_shapes_leave_a_queued_call_alone(pair):
    compiled, _ = pair
    inputs = [torch.randn(n % 4 + 1, 4, 6 + n % 7, 8, device="cuda") for n in range(8)]
    expected = [compiled(x).cpu() for x in inputs]
    torch.cuda._sleep(1_000_000_000)
    assert_matches([y.cpu() for y in list(map(compiled, inputs))], expected)


@pytest.mark.poros_gpu
def test_results_go_to_the_inputs_device(pair):
    compiled, model = pair
    x = torch.randn(2, 4, 8, 8)
    assert compiled(x).device.type == "cpu"
    assert_matches(compiled(x), model(x.cuda()))


@pytest.mark.poros_gpu
def test_work_runs_on_the_callers_stream_with_no_trip_through_the_host(pair):
    compiled, model = pair
    x, fresh = torch.zeros(2, 4, 8, 8, device="cuda"), torch.randn(2, 4, 8, 8, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        compiled(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)  # Work on another stream would see the zeros.
        x.copy_(fresh)
        result = compiled(x)
        assert not stream.query()
    stream.synchronize()
    assert_matches(result, model(fresh))


@pytest.mark.poros_gpu
def test_a_model_captured_on_the_cpu_runs_wholly_on_the_gpu(opaque):
    def model(x):
        return opaque(torch.arange(x.shape[0], dtype=x.dtype)) + torch.rand(1).floor() + x

    compiled = poros.compile(model, (poros.Input(min=(1,), max=(8,)),))
    x = torch.randn(5)
    result = compiled(x.cuda())
    assert result.is_cuda
    assert_matches(result, model(x))


def test_one_engine_with_inputs_and_outputs_in_another_order(poros_device):
    def model(unused, x, y):
        last = y.neg()
        return last - x, last, last

    x, y = torch.randn(2, 3, 4, device=poros_device)
    compiled = check(model, (x[0], x, y))
    assert_matches(compiled(x[0], y, x), model(x[0], y, x))
    assert_matches(compiled(x[0], y=y.cpu(), x=x), model(x[0], x, y))


def test_a_negated_view_and_a_parameter_as_inputs(poros_device):
    x = torch.tensor([1 + 2j], device=poros_device).conj().imag
    compiled = check(torch.exp, (torch.randn(1, device=poros_device),))
    assert x.is_neg() and x.is_contiguous()
    assert_matches(compiled(x), x.exp())
    result = compiled(nn.Parameter(x + 1))
    assert not result.requires_grad
    assert_matches(result, (x + 1).exp())


def test_overlapping_threads_leave_pytorchs_settings_as_they_were():
    def settings():
        return torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision

    before = settings()
    first, second = ([true_float32(), without_cudnn()] for _ in range(2))
    for each in (*first, *second):
        each.__enter__()
    for each in first:
        each.__exit__(None, None, None)
    assert settings() == (False, "ieee")
    for each in second:
        each.__exit__(None, None, None)
    assert settings() == before != (False, "ieee")


@pytest.mark.poros_gpu
@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_file_with_examples_on_the_gpu(suffix, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().requires_grad_(False)
    x, path = torch.randn(2, 4), tmp_path / f"model{suffix}"
    if suffix == ".pt":
        torch.jit.script(model).save(path)
    else:
        torch.export.save(torch.export.export(model, (x,)), path)
    result = check(path, (x.cuda(),))(x.cuda())
    assert result.is_cuda
    assert_matches(result, model(x))


@pytest.mark.poros_gpu
def test_a_context_is_renewed_after_many_changes_of_shape(pair, monkeypatch):
    monkeypatch.setattr(gpu, "MAX_CHANGES_OF_SHAPE", 3)
    _, model = pair
    compiled = poros.compile(model, (RANGE,), cuda_graphs=False, ladder=False)
    inputs = [torch.randn(n % 2 + 1, 4, 7, 7, device="cuda") for n in range(12)]
    assert_matches(list(map(compiled, inputs)), list(map(model, inputs)))
    assert compiled._engines[0].gpu._general.changes_of_shape <= 3
