"""Whatever is wrong with a model's files, the error is a PorosError that says what and where."""

import json
import struct
import tracemalloc

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import poros_py as poros
from poros_py import PorosError
from poros_py.frontends.paddle import load_paddle, reader
from poros_py.frontends.paddle.params import read_weights, write_weights
from poros_py.graph.torch_private import pytree
from poros_py.testing.paddle import recorded

fuzz = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=5000,
    suppress_health_check=list(HealthCheck),
)


def refused(path, *phrases):
    with pytest.raises(PorosError) as caught:
        load_paddle(path)
    message = str(caught.value)
    assert "\n" not in message
    assert [phrase for phrase in phrases if str(phrase) not in message] == [], message


def find(ops, name):
    return next(op for op in ops if op["#"] == name)


def weights_of(model):
    return read_weights(model, reader.read_program(model).parameters.values())


def test_missing_files(model):
    refused(model.with_name("other.json"), "other.json does not exist")
    refused(model.with_suffix(".pdiparams"), "holds only weights")
    model.with_suffix(".pdiparams").unlink()
    refused(model, "model.pdiparams", "No such file")
    model.unlink()
    refused(model.parent, model.parent, "holds no Paddle model")


def test_a_folder_of_two_models(model):
    for suffix in (".json", ".pdiparams"):
        model.with_name("second" + suffix).write_bytes(model.with_suffix(suffix).read_bytes())
    refused(model.parent, "several models (model.json, second.json)")


def test_weights_cut_at_any_length(model):
    file = model.with_suffix(".pdiparams")
    whole = file.read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        refused(model, file)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda w: {**w, "z": torch.ones(1)}, "has 6 parameters: the file holds more"),
        (lambda w: dict(list(w.items())[1:]), "has 6 parameters: the file holds 5"),
        (lambda w: {k: v.double() for k, v in w.items()}, "is torch.float64"),
        (
            lambda w: {k: v.flatten() for k, v in w.items()},
            "[3, 2, 3, 3] and is torch.float32 [54]",
        ),
    ],
)
def test_weights_of_another_model(model, change, phrase):
    write_weights(model.with_suffix(".pdiparams"), change(weights_of(model)))
    refused(model, "model.pdiparams does not match", phrase)


def test_a_claimed_size_is_checked_before_anything_is_allocated(model):
    descriptor = bytes([0x08, 5, 0x10, 0x80, 0x80, 0x80, 0x80, 0x01])
    header = struct.pack("<IQIi", 0, 0, 0, len(descriptor))
    model.with_suffix(".pdiparams").write_bytes(header + descriptor + bytes(16))
    tracemalloc.start()
    try:
        refused(model, f"needs {4 * 2**28} bytes and 16 are left")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"7", b'{"model_type": "bert"}', b"\xff\xfe\x00", b'{"base_code": {}}'],
)
def test_json_that_is_no_program(model, content):
    model.write_bytes(content)
    refused(model, model, "is not a Paddle program")


def test_a_newer_format(model, edit):
    edit(lambda document, _: document["base_code"].update(version=5))
    refused(model, model, "format version 5", "newest known is 4")


def test_a_file_past_the_size_limit(model):
    with model.open("r+b") as file:
        file.truncate(reader.MAX_FILE_BYTES + 1)
    refused(model, model, "256 MiB")


def test_a_training_program():
    def write(paddle, folder):
        program = paddle.static.Program()
        paddle.enable_static()
        try:
            with paddle.static.program_guard(program, paddle.static.Program()):
                loss = paddle.nn.Linear(4, 1)(paddle.static.data("x", [2, 4])).mean()
                paddle.optimizer.SGD(0.1).minimize(loss)
            paddle.base.core.serialize_pir_program(program, str(folder / "train.json"))
        finally:
            paddle.disable_static()

    refused(recorded("training", write), "train.json is a training program", "pd_op.mean_grad")


def test_every_unknown_op_is_listed_with_its_layer(model, edit):
    def change(_, ops):
        inner = find(ops, "1.if")["regions"][0]["blocks"][0]["ops"]
        for op, name in ((find(ops, "1.relu"), "fancy"), (find(inner, "1.tanh"), "fancier")):
            layer = {"N": "struct_name", "AT": {"#": "0.a_str", "D": f"/Net/{name}/"}}
            op.update({"#": f"1.{name}", "A": [layer]})

    edit(change)
    refused(model, model, "pd_op.fancy (at /Net/fancy/), pd_op.fancier (at /Net/fancier/)")


@pytest.mark.parametrize("depth", [reader.MAX_NESTING + 1, 100_000])
def test_nesting_past_the_limit(model, depth):
    opening, closing = '"regions": [{"blocks": [{"ops": [{"#": "1.if", ', "}]}]}]"
    nested = opening * (depth + 1) + '"I": []' + closing * (depth + 1)
    header = '"base_code": {"magic": "pir", "version": 4}'
    model.write_text(f'{{{header}, "program": {{{nested}}}}}', encoding="utf-8")
    refused(model, model, "more than 32 levels")


def test_a_value_used_before_it_exists(model, edit):
    edit(lambda _, ops: find(ops, "1.relu").update(I=[{"%": 999}]))
    refused(model, model, "uses value 999 before it is defined")


def test_a_program_that_keeps_state(model, edit):
    edit(lambda _, ops: find(ops, "1.relu").update({"#": "1.relu_", "I": [ops[0]["O"]]}))
    refused(model, model, "keeps state between calls")


def test_a_parameter_name_that_leaves_the_folder(model, edit):
    edit(lambda _, ops: ops[0]["A"].__setitem__(3, "../weights"))
    refused(model.rename(model.with_name("__model__.json")), "'../weights'", "not a file name")


def test_an_op_that_fails_is_named(model, edit, small):
    edit(lambda _, ops: find(ops, "1.conv2d").update(A=[]))
    with pytest.raises(PorosError, match=r"model.json: cannot run pd_op.conv2d at op 1: .*strides"):
        load_paddle(model).traceable(*small.runs[0].inputs)


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ((), r"takes the inputs \['x0'\], and got 0"),
        ((torch.ones(1, 2, 5, 5),) * 2, "and got 2"),
        ((torch.ones(2, 5, 5),), r"\[None, 2, 5, 5\], not torch.float32 \[2, 5, 5\]"),
        ((torch.ones(1, 2, 5, 6),), r"not torch.float32 \[1, 2, 5, 6\]"),
        ((torch.ones(1, 2, 5, 5).double(),), "not torch.float64"),
        ((3,), "not a int"),
    ],
)
def test_inputs_that_the_program_does_not_declare(small, inputs, phrase):
    with pytest.raises(PorosError, match=phrase):
        poros.compile(small.model, inputs)


def loads_or_is_refused(model, small):
    try:
        result = load_paddle(model).traceable(*small.runs[0].inputs)
    except PorosError:
        return
    assert all(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(result))


@fuzz
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 8), st.binary(max_size=12))))
def test_fuzzed_weights(model, small, splices):
    data = bytearray(small.model.with_suffix(".pdiparams").read_bytes())
    for start, length, replacement in splices:
        data[start : start + length] = replacement.ljust(length, b"\xff")
    model.with_suffix(".pdiparams").write_bytes(data)
    loads_or_is_refused(model, small)


def slots(node):
    """Every place in a document where a value stands."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


NAMES = ["1.if", "1.while", "2.yield", "1.fetch", "1.data", "p", "0.split", "1.add_", "0.a_array"]
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 30),
    st.sampled_from([2**31, 2**64, -(2**70), *NAMES]),
    st.floats(),
    st.text(max_size=3),
)
KEYS = st.sampled_from(["#", "%", "D", "VD", "TT", "N", "AT", "ops", "blocks"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4
)


@fuzz
@given(
    st.lists(
        st.tuples(st.randoms(use_true_random=True), st.booleans(), VALUES), min_size=1, max_size=3
    )
)
def test_fuzzed_programs(model, small, changes):
    document = json.loads(small.model.read_text(encoding="utf-8"))
    for random, is_removed, value in changes:
        parent, key = random.choice(list(slots(document)) or [({0: 0}, 0)])
        if is_removed:
            del parent[key]
        else:
            parent[key] = value
    model.write_text(json.dumps(document), encoding="utf-8")
    loads_or_is_refused(model, small)
