"""Each test asserts what TensorRT should do, with our workaround left out, and so fails today."""

import gc
import itertools
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py import Input, lowering, replay
from poros_py.builder.keys import Settings
from poros_py.builder.workers import Verdict, build_in_workers
from poros_py.converters import attention
from poros_py.graph.types import TensorType
from poros_py.network import (
    Activation,
    Elementwise,
    Network,
    Reduction,
    Tensor,
    float32,
    known_bugs,
    trt,
)
from poros_py.network import network as typed_layers
from poros_py.network.epilogues import Epilogues
from poros_py.network.reading import record_of
from poros_py.network.row_order import RowOrder
from poros_py.program import EngineSpec, Plan
from poros_py.runtime import gpu
from poros_py.runtime.context import Context, UnloadablePlan
from poros_py.runtime.execution_pool import ExecutionPool
from poros_py.testing import assert_matches, check
from tests.known_bugs.attended import WIDTH, Attended
from tests.known_bugs.decoder import RANGES, Decoder, let_matmuls_merge, prompts
from tests.known_bugs.epilogue import Epilogue, quarters

PLAIN, VECTOR = trt.MatrixOperation.NONE, trt.MatrixOperation.VECTOR
WITH_NAN = torch.tensor([[[[1.0, math.nan], [3.0, 2.0]]]])
MATRICES = (
    Input(min=(2, 3, 1, 1), max=(2, 3, 6, 9), names={3: "inner"}),
    Input(min=(3, 1, 1), max=(3, 9, 5), names={1: "inner"}),
)
reproduced = set()


def reproduces(name, *, needs_gpu=True):
    bug = getattr(known_bugs, name)
    reproduced.add(name)
    expected = (AssertionError, poros.PorosError)
    fails = pytest.mark.xfail(bug.is_present, reason=bug.symptom, raises=expected, strict=True)
    return lambda test: (pytest.mark.poros_gpu if needs_gpu else pytest.mark.slow)(fails(test))


def plan_of(make, *inputs):
    """Builds TensorRT's bare layers, which `make` adds."""
    net = Network({}, exact_float32=True, checked=True)
    net.output(make(net, *(net.input(TensorType(x.dtype, tuple(x.shape))) for x in inputs)))
    record = record_of(net, with_types=False)
    if record.native:
        config = (builder := net.raw.builder).create_builder_config()
        plan = builder.build_serialized_network(net.raw, config) or Verdict("it fails to build")
    else:
        ((_, plan),) = build_in_workers([record], Settings(), torch.device("cpu"), 1)
    assert not isinstance(plan, Verdict), plan.reason
    return record, plan


def run(make, *inputs):
    record, plan = plan_of(make, *inputs)
    spec = EngineSpec(
        (), (), record.profile, dict.fromkeys(record.outputs), (), (), False, 1, (), {}
    )
    pool = ExecutionPool(torch.device("cuda", torch.cuda.current_device()))
    return gpu.GpuEngine(spec, Plan(plan, "", None, "", True), pool, False)(inputs)[0].cpu()


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def dynamic(*shape):
    return Input(min=(1, shape[1], 8, 8), opt=shape, max=(4, shape[1], 40, 40))


@reproduces("TF32_IGNORES_FLAG")
def test_a_float32_matmul():
    a, b = torch.randn(2, 64, 64)
    result = run(lambda net, a, b: net.add("matrix_multiply", a, PLAIN, b, PLAIN), a, b)
    assert_matches(result, a @ b, max_error=1e-5)


@reproduces("ATTENTION_LAYER_IS_UNSOUND", needs_gpu=False)
def test_the_attention_layer_beside_other_attention(monkeypatch):
    def attend(q, k):
        return [F.scaled_dot_product_attention(q, x, x, is_causal=True) for x in (q, k)]

    monkeypatch.setattr(attention, "ATTENTION_LAYER_IS_UNSOUND", known_bugs.Bug("absent", ()))
    check(attend, tuple(torch.randn(1, 2, length, 64).half() for length in (256, 300)))


def every_rank(a, b):
    lefts, rights = (a, a[0, 0], a[0, 0, 0]), (b, b[0], b[0, :, 0])
    return [left @ right for left in lefts for right in rights], F.linear(a, b[0].T, b[0, 0])


def in_three(apart):
    """True float32 as three matmuls, each passed through `apart`."""

    def matmul(product, a, b, summed):
        (a_high, a_low), (b_high, b_low), each = (
            float32._split(a),
            float32._split(b),
            apart(product),
        )
        return each(a_low, b_high) + each(a_high, b_low) + each(a_high, b_high)

    return matmul


@reproduces("FUSED_SUM_OF_MATMULS")
def test_a_sum_of_matmuls(monkeypatch):
    monkeypatch.setattr(typed_layers, "exact_matmul", in_three(lambda product: product))
    check(every_rank, MATRICES)


@reproduces("SHARED_MATMUL_OPERAND")
def test_matmuls_that_share_an_operand(monkeypatch):
    monkeypatch.setattr(typed_layers, "exact_matmul", in_three(float32._unfused))
    check(lambda x: x @ x.flatten(0, 1)[:1].T, (torch.randn(2, 2, 16),))


@reproduces("EPILOGUE_READS_WRONGLY")
def test_a_convolution_added_to_its_own_input(monkeypatch):
    monkeypatch.setattr(lowering, "BARRIERS", ())
    first = nn.Conv2d(96, 96, 1, groups=96, bias=False)
    inner, last = nn.Conv2d(96, 96, 5, padding=2), nn.Conv2d(96, 96, 1)

    def block(x):
        return last((y := first(x).sigmoid()) + inner(y).sigmoid()).sigmoid()

    shapes = Input(min=(1, 96, 12, 4), opt=(6, 96, 12, 8), max=(8, 96, 12, 16))
    compiled = poros.compile(block, (shapes,), precision="fp16", verify=False)
    x = torch.randn(1, 96, 12, 4)
    assert_matches(compiled(x), block(x).detach(), max_error=3e-2)


@reproduces("READS_UNWRITTEN_MEMORY")
def test_a_small_decoder_at_each_shape(monkeypatch):
    let_matmuls_merge(monkeypatch)
    monkeypatch.setattr(gpu, "checked_run", Context.run)
    model = Decoder()
    compiled = poros.compile(model, RANGES, verify=False)
    for inputs in prompts():
        assert_matches(compiled(*inputs), model(*inputs), max_error=1e-3)


@reproduces("CAST_MATMUL_AFTER_LOOP")
def test_matmuls_of_a_recurrent_layers_result(monkeypatch):
    monkeypatch.setattr(Tensor, "materialized", lambda x: x)
    monkeypatch.setattr(Epilogues, "guarded_cast", lambda *_: None)
    lstm, w = nn.LSTM(16, 16).requires_grad_(False), torch.randn(16, 16)

    def model(x):
        y = lstm(x)[0]
        return y @ w[0], torch.einsum("abc,abd->acd", y, x), torch.addmm(w[0], y[0], w)

    rows, x = Input(min=(1, 1, 16), max=(5, 3, 16)), torch.randn(2, 2, 16)
    compiled = poros.compile(model, (rows,), precision="fp16", accumulate_fp32=True, verify=False)
    assert_matches(compiled(x), model(x), max_error=3e-2)


@reproduces("FP16_CONV3D_LOSES_A_DIGIT")
def test_an_fp16_3d_convolution():
    x, weight = torch.randn(1, 32, 8, 8, 8).half(), torch.randn(32, 32, 3, 3, 3).half() / 30

    def make(net, x):
        kernel = {1: net.constant(weight)}
        return net.add("convolution_nd", x, 32, [3, 3, 3], trt.Weights(), inputs=kernel)

    assert_matches(run(make, x).float(), F.conv3d(x.float(), weight.float()), relative_l2=4e-4)


@reproduces("AVERAGE_MISCOUNTS_PADDING")
def test_average_pooling_without_the_padding():
    def make(net, x):
        settings = {"stride_nd": [2, 2], "padding_nd": [1, 1]}
        pools = [
            net.add(
                "pooling_nd", x, average, [3, 3], average_count_excludes_padding=each, **settings
            )
            for each in (True, False)
        ]
        return net.concat(pools, 0)

    x, average = torch.randn(2, 3, 8, 5), trt.PoolingType.AVERAGE
    expected = [F.avg_pool2d(x, 3, 2, 1, count_include_pad=each) for each in (False, True)]
    assert_matches(run(make, x), torch.cat(expected))


@reproduces("MAXIMUM_LOSES_NAN")
def test_the_maximum_with_nan():
    ones = torch.ones_like(WITH_NAN)
    result = run(lambda net, a, b: net.add("elementwise", a, b, Elementwise.MAX), ones, WITH_NAN)
    assert result.isnan().any()


@reproduces("ROW_ORDER_MISPLACED")
def test_a_batched_matmul_after_attention(monkeypatch):
    monkeypatch.setattr(RowOrder, "transposable", lambda _, x, order: x)
    model, x = Attended(), torch.randn(3, 20, WIDTH)
    compiled = poros.compile(model, (x,), precision="fp16", verify=False)
    assert_matches(compiled(x), model(x).detach(), relative_l2=1e-2)


def batched_matmul(net, a, b):
    return net.add("matrix_multiply", a, PLAIN, b, PLAIN)


@reproduces("EPILOGUE_MISREADS_SCALAR")
def test_a_scaled_batch_of_dot_products():
    x = torch.randn(4, 1, 16).half()
    result = run(lambda net, x: batched_matmul(net, x, x.reshape(4, 16, 1)) * 2, x)
    assert_matches(result, x @ x.mT * 2, relative_l2=1e-2)


def check_bare_epilogue(monkeypatch, name, precision):
    monkeypatch.setattr(Epilogues, "guarded_cast", lambda *_: None)
    monkeypatch.setattr(Epilogues, "guarded_operand", lambda _, x, function: x)
    model, x = Epilogue(name), quarters(60, 64)
    compiled = poros.compile(model, (x,), precision=precision, verify=False)
    assert_matches(compiled(x).float(), model(x).detach().float(), relative_l2=1e-2)


@reproduces("EPILOGUE_ENDS_IN_TWO_CASTS")
def test_a_scaled_matmul_as_the_float32_result(monkeypatch):
    check_bare_epilogue(monkeypatch, "scaled", "fp16")


@reproduces("EPILOGUE_ROUNDS_TO_INTEGERS")
def test_a_matmul_cast_to_integers(monkeypatch):
    check_bare_epilogue(monkeypatch, "int32", "tf32")


@reproduces("EPILOGUE_LOSES_BIAS")
def test_a_squared_relu(monkeypatch):
    check_bare_epilogue(monkeypatch, "squared relu", "tf32")


@reproduces("POOLING_SKIPS_NAN")
def test_max_pooling_with_nan():
    result = run(lambda net, x: net.add("pooling_nd", x, trt.PoolingType.MAX, [2, 2]), WITH_NAN)
    assert result.isnan().all()


@reproduces("REDUCTION_SKIPS_NAN")
def test_a_reduction_with_nan():
    assert run(lambda net, x: net.add("reduce", x, Reduction.MAX, 12, True), WITH_NAN).isnan().all()


@reproduces("REDUCTION_MIXES_UP_VIEWS")
def test_the_sum_of_a_tensor_less_its_roll(monkeypatch):
    def model(x):
        return (x - x.roll(1, 0)).sum(1)

    monkeypatch.setattr("poros_py.network.fused_reductions._gathered", lambda x: x)
    x = torch.randn(9, 7)
    assert_matches(poros.compile(model, (x,), verify=False)(x), model(x))


@reproduces("BROADCAST_OUTGROWS_ROW")
def test_a_softmax_that_is_broadcast(monkeypatch):
    def model(x, row):
        return x * row.softmax(-1)

    monkeypatch.setattr("poros_py.network.fused_reductions._gathered", lambda x: x)
    inputs = torch.randn(3, 8, 33), torch.randn(3, 1, 33)
    assert_matches(poros.compile(model, inputs, verify=False)(*inputs), model(*inputs))


@reproduces("STEP_MOVES_ABOVE_SUM")
def test_a_step_on_the_axis_that_a_sum_keeps(monkeypatch):
    def make(net, x):
        return net.add("slice", x.slice(0, 40, 33).sum(0, True), [0], [1], [-1])

    monkeypatch.setattr("poros_py.network.fused_reductions._gathered", lambda x: x)
    x = torch.randn(80)  # With room before the part that is summed, for the wrong reads.
    assert_matches(run(make, x), x[40:73].sum(0, True))


@reproduces("UNROLLED_REDUCTION_MISREADS")
def test_the_maximum_of_a_short_softmax(monkeypatch):
    def model(x):
        return x.softmax(0).amax(0)

    monkeypatch.setattr("poros_py.network.short_reductions.MAX_UNROLLED", 0)
    x = torch.randn(6, 4)
    assert_matches(poros.compile(model, (x,), verify=False)(x), model(x))


@reproduces("CLIP_LOSES_NAN")
def test_a_clip_of_nan():
    result = run(lambda net, x: net.activation(x, Activation.CLIP, alpha=0, beta=2), WITH_NAN)
    assert result.isnan().any()


@reproduces("DECONVOLUTION_FAILS")
def test_a_deconvolution_with_stride_and_dilation():
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(2, 3, 3, 3)

    def make(net, x):
        settings = {"inputs": {1: net.constant(weight)}, "stride_nd": [2, 2], "dilation_nd": [2, 2]}
        return net.add("deconvolution_nd", x, 3, [3, 3], trt.Weights(), **settings)

    assert_matches(run(make, x), F.conv_transpose2d(x, weight, None, 2, dilation=2), max_error=1e-2)


@reproduces("CONSTANT_LOGIC_FAILS", needs_gpu=False)
def test_and_with_false():
    def make(net, x):
        return net.add("elementwise", x, net.constant([False]), Elementwise.AND)

    plan_of(make, torch.ones(3, dtype=torch.bool))


@reproduces("NON_ZERO_FAILS", needs_gpu=False)
def test_non_zero():
    plan_of(lambda net, x: net.wrap(net.raw.add_non_zero(x.raw)), torch.ones(2, 2))


@reproduces("VECTOR_MATMUL_FAILS", needs_gpu=False)
def test_matmuls_of_one_vector(monkeypatch):
    def linear(net, x, weight, bias):
        product = net.matmul(x.with_rank(2), weight.with_rank(2), transpose_b=True)
        return product.reshape([*x.shape[:-1], *weight.shape[:-1]])

    monkeypatch.setattr("poros_py.converters.matmul.linear", linear)
    monkeypatch.setattr(typed_layers, "exact_matmul", in_three(lambda product: product))
    check(lambda a, b: (a @ (vector := b[0, :, 0]), a[0, 0] @ vector), MATRICES)


@reproduces("ONE_HEAD_ATTENTION_CRASHES", needs_gpu=False)
def test_one_head_attention(monkeypatch):
    def permute(x, order):
        shape = [x.shape[axis] for axis in order]
        return x.net.add("shuffle", x, shape=shape, first_transpose=list(order))

    monkeypatch.setattr(Tensor, "permute", permute)
    layers = [nn.Linear(32, 32).half() for _ in range(3)]

    def model(x):
        heads = [each(x).unflatten(2, [1, -1]).transpose(1, 2) for each in layers]
        return x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    for batch in (1, 2):
        check(model, (torch.randn(batch, 16, 32).half(),))


@reproduces("ONE_CHANNEL_SLICE_POOLING_FAILS")
def test_pooling_one_channel_of_a_tensor(monkeypatch):
    monkeypatch.setattr(Tensor, "materialized", lambda x: x)
    for pool, spec in itertools.product(
        (F.max_pool2d, F.avg_pool2d), (torch.randn(2, 3, 12, 12), dynamic(2, 3, 12, 12))
    ):
        check(lambda x, pool=pool: pool(x[:, 1:2], 3, 2), (spec,))
        check(lambda x, pool=pool: pool(x[:, :1, 1:], 3, 1, 1), (spec,))


@reproduces("USER_ALLOCATION_FAILS")
def test_a_dynamic_engine_that_may_not_allocate(monkeypatch):
    def config_of(*args, real=replay.config_of):
        (config := real(*args)).set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return config

    monkeypatch.setenv("POROS_BUILD_WORKERS", "0")
    monkeypatch.setattr(replay, "config_of", config_of)
    check(
        nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), (dynamic(2, 8, 12, 12),)
    )


@pytest.mark.poros_gpu
def test_an_engine_loads():
    x = torch.randn(3)
    if known_bugs.REFUSES_HOPPER.is_present and torch.cuda.get_device_capability() == (9, 0):
        with pytest.raises(UnloadablePlan):
            run(lambda net, x: -x, x)
    else:
        assert_matches(run(lambda net, x: -x, x), -x)


@reproduces("BUILDER_IS_EXPONENTIAL", needs_gpu=False)
def test_a_chain_of_normalisations(monkeypatch):
    def model(x):
        for axis in (1, 0) * 5:
            x = x - x.logsumexp(axis, keepdim=True)
        return x

    monkeypatch.setattr("poros_py.network.short_reductions.MAX_UNROLLED", 0)
    monkeypatch.setenv("POROS_BUILD_SECONDS", "4")
    assert not poros.compile(model, (torch.randn(4, 4),)).report.cuts


@reproduces("MERGES_POINTWISE_CONVOLUTIONS")
def test_two_wide_pointwise_convolutions(monkeypatch):
    def seconds():
        model = nn.Sequential(nn.Conv2d(1152, 320, 1), nn.Conv2d(320, 1280, 1)).half()
        start = time.perf_counter()
        check(model, (torch.randn(1, 1152, 7, 7).half(),))
        return time.perf_counter() - start

    apart = seconds()
    monkeypatch.setattr(lowering, "BARRIERS", ())
    assert seconds() < 3 * apart + 3


def growth_over_compiles():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.SiLU()).half(), torch.randn(1, 8, 9, 9).half()
    held = []
    for _ in range(16):
        poros.compile(model, (x,), cache=False, verify=False)
        held.append(resident_megabytes())
    return held[-1] - held[3]


def in_a_new_process(measure):
    """There, no memory that earlier tests freed hides a growth, and a CUDA error harms no test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure).result()


@reproduces("KERNELS_ARE_NEVER_UNLOADED")
def test_loading_an_engine_again_and_again():
    assert in_a_new_process(growth_over_compiles) < 2


def growth_over_changes_of_shape():
    gpu.MAX_CHANGES_OF_SHAPE = math.inf
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3))
    compiled = poros.compile(model, (dynamic(2, 8, 12, 12),), cuda_graphs=False)
    inputs, held = [torch.randn(n, 8, 13, 13, device="cuda") for n in (1, 2)], []  # Not pinned.
    for calls in (100, 10_000):
        for x in inputs * calls:
            compiled(x)
        held.append(resident_megabytes())
    return held[1] - held[0]


@reproduces("CONTEXT_GROWS_WITH_SHAPES")
def test_changing_a_contexts_shape_again_and_again():
    assert in_a_new_process(growth_over_changes_of_shape) < 5


def fails_after_an_empty_padding():
    def padded(x):
        return F.pad(x, (0, torch.sym_max(8 - x.shape[1], 0)))

    def model(x):
        return padded((x - padded(x).sum(1, True)).square()).sum(1)

    typed_layers._never_empty = lambda amount: amount
    compiled = poros.compile(model, (Input(min=(1, 1), opt=(3, 4), max=(5, 19)),), verify=False)
    try:
        for shape in [(3, 4), (1, 1), (5, 19), (2, 7)]:
            compiled(torch.randn(shape).cuda()).cpu()
    except Exception as error:
        return "illegal" in str(error).lower()
    return False


@reproduces("EMPTY_PADDING_CRASHES")
def test_a_padding_that_was_empty():
    assert not in_a_new_process(fails_after_an_empty_padding)


def test_every_bug_has_a_reproducer_and_is_cited():
    bugs = {name for name, each in vars(known_bugs).items() if isinstance(each, known_bugs.Bug)}
    assert bugs == reproduced | {"REFUSES_HOPPER"}
    package = Path(poros.__file__).parent
    files = [*package.rglob("*.py"), Path(__file__).parents[2] / "pyproject.toml"]
    code = "".join(path.read_text() for path in files if path.name != "known_bugs.py")
    assert not [name for name in bugs if name not in code]
