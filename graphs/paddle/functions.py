"""Paddle's public functions as saved programs, called as their docstrings' examples call them."""

import contextlib
import doctest
import inspect
import io
import json
import operator
import re
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from graphs.paddle.more_calls import MORE_CALLS
from poros_py.testing.paddle import PaddleCase, recorded, run_model, save_case, save_runs

MODULES = ("paddle", "paddle.nn.functional", "paddle.vision.ops")
MAX_CALLS = 10
MAX_ELEMENTS = 2**18

# Their examples change the process's state or use files, and they compute no tensor.
_NOT_COMPUTING = re.compile(
    r"(set|get|enable|disable|in|use)_.*|.*(seed|grad|_enabled|autocast.*)|save|load|summary|flops"
    r"|batch|create_parameter|read_file|decode_jpeg|.*dlpack|sdp_kernel"
)
# Paddle reads out of bounds, or has no one answer, unless these get values as in their examples.
_EXAMPLES_ONLY = re.compile(r"searchsorted|bucketize|.*(roi|nms|proposals|loss|attention).*")
# One example sorts ties unstably. Another is saved without a write, and returns stale memory.
_NO_ONE_ANSWER = ("argsort", "isin")


def record_functions():
    """The folder with a recording for each function, and why each of the others has none."""

    def write(paddle, folder):
        unsaved = {}
        for name in _public(paddle):
            if reason := _record(paddle, name, folder / name):
                unsaved[name] = reason
        (folder / "unsaved.json").write_text(json.dumps(unsaved, indent=0), encoding="utf-8")

    folder = recorded("functions", write)
    return folder, json.loads((folder / "unsaved.json").read_text(encoding="utf-8"))


def _find(paddle, name):
    return operator.attrgetter(name.removeprefix("paddle."))(paddle) if "." in name else paddle


def _public(paddle):
    names = {f"{module}.{name}" for module in MODULES for name in _find(paddle, module).__all__}
    return sorted(name for name in names if inspect.isroutine(_find(paddle, name)))


def _record(paddle, name, folder):
    """Saves and runs one program with all the calls that Paddle can save. Says why if none."""
    if _NOT_COMPUTING.fullmatch(name.rpartition(".")[2]):
        return "It computes no tensor"
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        warnings.simplefilter("ignore")
        if not (calls := _example_calls(paddle, name)):
            return "It gives no tensor on the CPU"
        calls = [call for call in calls if _runs(paddle, name, [call], Path(scratch))][:MAX_CALLS]
        if not calls:
            return "Paddle cannot save it, or cannot run what it saved"
        folder.mkdir()
        save_runs(folder, _runs(paddle, name, calls, folder))
    return None


def _example_calls(paddle, name):
    """The arguments that the examples pass, with each tensor as a torch tensor."""
    function, calls, depth = _find(paddle, name), [], [0]

    def spy(*args, **kwargs):
        depth[0] += 1
        try:
            call = _map(lambda x: _from_paddle(x, paddle), (args, kwargs), paddle.Tensor)
            result = function(*args, **kwargs)
        finally:
            depth[0] -= 1
        if "axis" in call[1]:  # As an input of the program, it would be refused.
            call[1]["axis"] = _map(lambda x: x.squeeze().tolist(), call[1]["axis"], torch.Tensor)
        if _leaves(result, paddle.Tensor) and "out" not in kwargs:
            calls.append(call)
        return result

    def method(*args, **kwargs):
        return (plain_method if depth[0] else spy)(*args, **kwargs)

    short = name.rpartition(".")[2]
    plain_method = getattr(paddle.Tensor, short, function)
    generator = np.random.default_rng(0)
    scope = {
        "paddle": paddle,
        "np": np,
        "f": spy,
        "t": paddle.to_tensor,
        "r": lambda *shape: paddle.to_tensor(generator.normal(size=shape), "float32"),
        "u": lambda *shape: paddle.to_tensor(generator.uniform(size=shape), "float32"),
        "i": lambda low, high, *shape: paddle.to_tensor(generator.integers(low, high, shape)),
    }
    paddle.seed(0)
    np.random.seed(0)
    with (
        mock.patch.object(paddle.Tensor, short, method, create=True),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for example in _own_examples(name):
            exec(example, scope)
        for example in _examples(paddle, name):
            if not re.search(r"enable_static|set_device|set_default|backward|\.grad", example):
                with contextlib.suppress(Exception):
                    exec(example, scope)
    return [c for c in calls if all(x.numel() <= MAX_ELEMENTS for x in _leaves(c, torch.Tensor))]


def _own_examples(name):
    found = (
        calls
        for names, calls in MORE_CALLS.items()
        if name.removeprefix("paddle.") in names.split()
    )
    return [f"f({call})" for calls in found for call in calls]


def _examples(paddle, name):
    """The docstring's statements, calling `f`. An in-place form may borrow its plain form's."""
    function, short = _find(paddle, name), name.rpartition(".")[2]
    text = inspect.getdoc(function) or ""
    if short in _NO_ONE_ANSWER:
        return []
    if ">>>" not in text:
        with contextlib.suppress(AttributeError):
            function = _find(paddle, name.removesuffix("_"))
            text = (inspect.getdoc(function) or "").replace(f".{short[:-1]}(", f".{short}(")
    # An alias has the examples of the function that it stands for.
    spellings = f"{short}|{function.__name__.lstrip('_')}"
    text = re.sub(rf"\b(paddle|F)(\.\w+)*\.({spellings})\(", "f(", text)
    if f"import {short}\n" in text:
        text = text.replace(f" {short}(", " f(")
    text = re.sub(r"# *doctest:.*", "pass", text)
    with contextlib.suppress(ValueError):
        return [example.source for example in doctest.DocTestParser().get_examples(text)]
    return [line.strip()[4:] for line in text.splitlines() if line.strip().startswith(">>> ")]


def _from_paddle(x, paddle):
    # Engines have no float64, and most examples have it only because NumPy does.
    narrow = x.dtype in (paddle.float64, paddle.float16, paddle.bfloat16)
    return torch.from_numpy((x.astype("float32") if narrow else x).numpy().copy())


def _map(function, value, kind):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(function, item, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _leaves(value, kind):
    found = []
    _map(found.append, value, kind)
    return found


def _runs(paddle, name, calls, folder):
    """Paddle's results on the examples' values and on others, or None where it fails."""
    examples = _leaves(calls, torch.Tensor)

    def build(paddle, extra, *inputs):
        remaining = iter(inputs)
        results = [
            _find(paddle, name)(*args, **kwargs)
            for args, kwargs in _map(lambda _: paddle.assign(next(remaining)), calls, torch.Tensor)
        ]
        outputs = _leaves(results, paddle.pir.Value)
        # Paddle refuses inputs that no output needs, and programs that have no input.
        kept = [paddle.assign(x) for x in (extra, *inputs)]
        return {f"output {index}": y for index, y in enumerate(outputs and [*outputs, *kept])}

    model, feed = folder / "model.json", [torch.zeros(1), *examples]
    try:
        names = save_case(paddle, PaddleCase(name, build, tuple(feed)), model)
        runs = run_model(paddle, model, [feed], names)
    except Exception:
        return None
    if not _EXAMPLES_ONLY.fullmatch(name.rpartition(".")[2]):
        generator = torch.Generator().manual_seed(0)
        # The examples' values are few, round and mostly positive, which would hide a wrong rule.
        other = [
            x + torch.randn(x.shape, generator=generator) if x.is_floating_point() else x
            for x in feed
        ]
        with contextlib.suppress(Exception):
            runs += run_model(paddle, model, [other], names)
    return runs
