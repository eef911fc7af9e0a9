"""Each converter of the catalogue fails with its own name, and the right ones pass."""

import functools
import inspect
import logging
import re

import pytest
import torch

import poros_py as poros
from graphs.converters import broken
from graphs.converters.broken import CATALOGUE, CENTRE, RMS, WEIGHT, X
from poros_py.network import Network, Tensor, Unsupported
from poros_py.testing import assert_matches, check, check_converter, check_opinfo
from poros_py.testing.hard_cases import GROUPS

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("scratch_registry")


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.converter.__name__)


def model_of(function, args):
    def is_input(arg):
        return type(arg) in (torch.Tensor, poros.Input)

    def model(*inputs):
        given = iter(inputs)
        return function(*(next(given) if is_input(arg) else arg for arg in args))

    return model, tuple(filter(is_input, args))


def named(function):
    line = inspect.getsourcelines(function)[1]
    return f"{function.__qualname__.replace('.<locals>', '')} ({inspect.getfile(function)}:{line})"


@each_of(CATALOGUE)
def test_check_names_the_converter(case):
    poros.converter(case.op)(case.converter)
    with pytest.raises(AssertionError) as failure:
        check(*model_of(case.called, case.args), converters=[case.converter])
    assert named(case.converter) in str(failure.value)
    assert re.search(case.message, str(failure.value))
    assert "torch_ops" not in str(failure.value)


@pytest.mark.slow
@each_of([case for case in CATALOGUE if case.benign])
def test_the_hard_cases_find_what_one_example_hides(case):
    poros.converter(case.op)(case.converter)
    check(*model_of(case.called, case.benign), converters=[case.converter])
    with pytest.raises(AssertionError) as failure:
        check_converter(case.converter, case.benign)
    assert named(case.converter) in str(failure.value).splitlines()[0]
    rows = re.search(rf"\n  {case.group}.*(\n {{18}}.*)*", str(failure.value))[0]
    assert "IS WRONG" in rows or "CRASHES" in rows


def test_a_negative_axis_is_tried_unasked():
    poros.converter(CENTRE)(broken.wrong_for_negative_axes)
    with pytest.raises(AssertionError, match=r"IS WRONG +dim=-1: (?s:.*)REDUCE"):
        check_converter(broken.wrong_for_negative_axes, (X, 1), skip=GROUPS.keys() - {"axes"})


def test_a_crash_fails_check_unasked_with_its_own_traceback():
    poros.converter(aten.mish.default)(broken.divides_by_zero)
    with pytest.raises(AssertionError, match=r"in divides_by_zero\n +return 1 / 0") as failure:
        check(torch.nn.Mish(), (X,))
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("function", [broken.divides_by_zero, broken.crashes_on_the_real_network])
def test_in_compile_a_crash_is_a_warning_and_a_line_of_the_report(function, caplog):
    poros.converter(aten.mish.default)(function)
    fast = poros.compile(lambda x: aten.mish(aten.mish(x)), (X,))
    assert_matches(fast(X), aten.mish(aten.mish(X)))
    assert any(
        r.levelno == logging.WARNING and named(function) in r.message for r in caplog.records
    )
    assert {(each.converter, each.crashed) for each in fast.report.refusals} == {
        (f"graphs.converters.broken.{function.__name__}", True)
    }
    assert "crashed" in str(fast.report)


def test_a_crash_that_only_a_lower_precision_meets():
    @poros.converter(aten.relu.default)
    def relu(net: Network, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32
        return x.relu()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    with pytest.raises(AssertionError, match=r"\.relu .* raised AssertionError"):
        check(model, (X,), precision="fp16")


def test_a_converter_that_is_not_the_registered_one():
    def first(net: Network, x: Tensor) -> Tensor:
        return -x

    def second(net: Network, x: Tensor) -> Tensor:
        return -x

    with pytest.raises(AssertionError, match=r"first .* is not registered"):
        check(torch.neg, (X,), converters=[first])
    for function in (first, second):
        poros.converter(aten.neg)(function)
    with pytest.raises(AssertionError, match=r"first .* is converted by .*second"):
        check(torch.neg, (X,), converters=[second, first])
    with pytest.raises(AssertionError, match="is not a converter"):
        check(torch.neg, (X,), converters=[aten.neg.default])
    check(torch.neg, (X,), converters=second)


def test_a_partial_or_an_object_is_named_too():
    def scaled(net: Network, x: Tensor, *, by: float) -> Tensor:
        return x * by

    class Scaled:
        def __call__(self, net: Network, x: Tensor) -> Tensor:
            return x * 2

    for function, name in ((functools.partial(scaled, by=2), "scaled"), (Scaled(), "Scaled")):
        poros.converter(aten.neg.default)(function)
        with pytest.raises(AssertionError, match=rf"The converter \S+\.{name} \(.*py:\d+\) made"):
            check(torch.neg, (X,), converters=[function])


def test_only_the_converter_at_fault_is_named():
    @poros.converter(aten.cos.default)
    def innocent(net: Network, x: Tensor) -> Tensor:
        return x.cos()

    poros.converter(CENTRE)(broken.wrong_for_negative_axes)
    with pytest.raises(AssertionError, match="wrong_for_negative_axes") as failure:
        check(lambda x: CENTRE(CENTRE(x.cos(), 1).exp(), -1).cos(), (X,))
    assert "innocent" not in str(failure.value)
    assert "COS" not in str(failure.value)


def test_the_report_says_what_made_each_op():
    @poros.converter(aten.sin.default)
    def sine(net: Network, x: Tensor) -> Tensor:
        return x.sin()

    report = check(lambda x: x.sinc().relu(), (X,), converters=[sine]).report
    made = {each.op: each for each in report.conversions}
    assert made["aten.relu.default"].converter == "poros_py.converters.activations.relu"
    assert made["aten.relu.default"].stands_for == ""
    sin = made["aten.sin.default"]
    assert named(sine).endswith(f"({sin.defined_at})")
    assert (sin.stands_for, sin.decomposition) == ("aten.sinc.default", "torch._refs.sinc")
    assert sin.layers == 1
    assert "torch._refs.sinc" in str(report)
    assert report.to_dict()["conversions"][-1]["converter"].endswith("relu")


@pytest.mark.slow
def test_a_right_converter_passes_every_hard_case():
    @poros.converter(RMS)
    def rms(net: Network, x: Tensor, weight: torch.Tensor, eps: float) -> Tensor:
        if not x.dtype.is_floating_point:
            raise Unsupported("it takes floats")
        return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight

    findings = check_converter(rms, (X, WEIGHT, 1e-5))
    verdicts = {each.name: (each.verdict, each.detail) for each in findings.cases}
    assert verdicts["int64"] == ("declines", "it takes floats")
    assert verdicts["weight computed"] == ("declines", "weight is computed, and must be a constant")
    for name in ("float16", "bfloat16", "NaN", "infinity", "0-d", "the first axis", "eps=0.0"):
        assert verdicts[name] == ("converts", "")


@pytest.mark.slow
def test_opinfo_samples_go_straight_to_the_converter():
    poros.converter(aten._softmax.default)(broken.is_on_an_inner_op)
    check_opinfo("softmax", converters=[broken.is_on_an_inner_op], samples=3)
    with pytest.raises(AssertionError, match="no float32 sample of nn"):
        check_opinfo("nn.functional.relu", converters=[broken.is_on_an_inner_op])
    poros.converter(aten.mish.default)(broken.always_declines)
    with pytest.raises(AssertionError, match=r"always_declines(?s:.*)not today"):
        check_opinfo("nn.functional.mish", converters=[broken.always_declines])


def test_bad_arguments_are_refused():
    poros.converter(CENTRE)(broken.wrong_at_size_1)
    with pytest.raises(poros.PorosError, match=r"refuses the example(?s:.*)do not fit"):
        check_converter(broken.wrong_at_size_1, (X,))
    with pytest.raises(poros.PorosError, match=r"refuses the example(?s:.*)out of range"):
        check_converter(broken.wrong_at_size_1, (X, 7))
    with pytest.raises(poros.PorosError, match="skip has 'nan'"):
        check_converter(broken.wrong_at_size_1, (X, 1), skip=["nan"])
