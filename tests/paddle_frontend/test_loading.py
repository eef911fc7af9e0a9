"""The forms that a Paddle model comes in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import poros_py as poros
from graphs.paddle.samples import dynamic_input, normal
from poros_py.frontends.load import load_source
from poros_py.frontends.paddle import is_paddle_model, legacy, load_paddle, registry
from poros_py.frontends.paddle.__main__ import main as translate_command
from poros_py.frontends.paddle.params import read_weights, write_weights
from poros_py.frontends.paddle.program import Parameter
from poros_py.frontends.paddle.reader import read_program
from poros_py.frontends.source import DeclaredInput
from poros_py.testing import assert_matches, check
from poros_py.testing import paddle as recordings
from poros_py.testing.paddle import (
    PaddleCase,
    Recording,
    assert_matches_paddle,
    record,
    recorded,
    run_model,
)

ROOT = Path(__file__).parents[2]


def runs_as_paddle(path, recording):
    assert_matches_paddle(load_paddle(path).traceable, recording)


def test_what_counts_as_a_paddle_model(tmp_path):
    assert all(map(is_paddle_model, (tmp_path, Path("a.json"), Path("a.pdmodel"))))
    assert not any(map(is_paddle_model, (Path("a.pt"), torch.nn.ReLU(), None)))


def test_compiling_never_imports_paddle(small):
    script = (
        "import sys, torch, poros_py as poros\n"
        "poros.compile(sys.argv[1], (torch.ones(1, 2, 5, 5),), verify=False)\n"
        "print('paddle' in sys.modules)"
    )
    command = [sys.executable, "-c", script, small.model]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split()[-1] == "False"


def test_a_folder_with_other_json_in_it(model, small):
    model.with_name("config.json").write_text("{}", encoding="utf-8")
    runs_as_paddle(model.parent, small)


def test_a_program_that_an_editor_has_saved(model, small):
    pretty = json.dumps(json.loads(model.read_text(encoding="utf-8")), indent=4)
    model.write_text(pretty, encoding="utf-8-sig", newline="\r\n")
    runs_as_paddle(model, small)


def test_format_version_1_with_its_narrower_attributes(model, small):
    text = model.read_text(encoding="utf-8").replace('"version":4', '"version":1')
    model.write_text(text.replace("a_i64", "a_i32").replace("a_f64", "a_f32"), encoding="utf-8")
    runs_as_paddle(model, small)


def test_inputs_by_name_and_no_parameters():
    case = PaddleCase("difference", lambda _, a, b: a - b, (dynamic_input((1, 2, 3), 4), normal(4)))
    recording = record(case)
    assert not recording.model.with_suffix(".pdiparams").exists()
    source = load_paddle(recording.model.parent)
    assert source.inputs == (
        DeclaredInput("x0", torch.float32, (None, 4)),
        DeclaredInput("x1", torch.float32, (4,)),
    )
    a, b = recording.runs[-1].inputs
    assert torch.equal(source.traceable(x1=b, x0=a), a - b)
    assert_matches(poros.compile(recording.model, case.inputs)(x1=b, x0=a), a - b)


def deep_layer(paddle):
    """Has more than ten parameters of one shape, so that their order in the file matters."""
    paddle.seed(0)
    layers = [each for _ in range(12) for each in (paddle.nn.Linear(4, 4), paddle.nn.Tanh())]
    return paddle.nn.Sequential(*layers, paddle.nn.BatchNorm1D(4), paddle.nn.Dropout(0.5))


def save_with_result(paddle, layer, folder, x, **options):
    layer.eval()
    spec = paddle.static.InputSpec([None, *x.shape[1:]])
    paddle.jit.save(layer, str(folder / "net"), input_spec=[spec], **options)
    np.save(folder / "result.npy", layer(paddle.to_tensor(x.numpy())).numpy())


@pytest.mark.parametrize("is_separate", [False, True])
def test_combined_and_separate_parameter_files(is_separate):
    x = normal(3, 4)

    def write(paddle, folder):
        save_with_result(paddle, deep_layer(paddle), folder, x, separate_parameters=is_separate)

    folder = recorded(f"separate-{is_separate}", write)
    assert (folder / "__model__.json").exists() == is_separate
    assert_matches(load_paddle(folder).traceable(x), np.load(folder / "result.npy"))


def test_weights_of_every_type_are_read_and_written_bit_for_bit(tmp_path):
    dtypes = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64".split()  # noqa: SIM905
    values = torch.arange(300).reshape(2, 150) % 7

    def write(paddle, folder):
        class Holder(paddle.nn.Layer):
            def __init__(self):
                super().__init__()
                for dtype in dtypes:
                    held = paddle.to_tensor(values.numpy()).cast(dtype)
                    self.register_buffer(f"of_{dtype}", held)

            def forward(self, x):
                return x + 1, *(paddle.assign(getattr(self, f"of_{dtype}")) for dtype in dtypes)

        paddle.jit.save(Holder(), str(folder / "net"), input_spec=[paddle.static.InputSpec([1])])

    model = recorded("dtypes", write) / "net.json"
    _, *held = load_paddle(model).traceable(torch.ones(1))
    assert_matches(held, [values.to(getattr(torch, dtype)) for dtype in dtypes], atol=0)
    write_weights(tmp_path / "copy", read_weights(model, read_program(model).parameters.values()))
    assert (tmp_path / "copy").read_bytes() == model.with_suffix(".pdiparams").read_bytes()


def test_a_live_layer_compiles_and_is_left_as_it_was(paddle):
    layer = deep_layer(paddle)
    layer[0].eval()
    before = {name: value.numpy() for name, value in layer.state_dict().items()}
    compiled = check(layer, (dynamic_input((1, 2, 8), 4),))
    assert [part.training for part in layer] == [False] + [True] * 25
    assert all(np.array_equal(value, layer.state_dict()[name]) for name, value in before.items())
    x = normal(5, 4)
    layer.eval()
    assert_matches(compiled(x), layer(paddle.to_tensor(x.numpy())).numpy())


def test_a_live_layer_with_python_control_flow(paddle):
    class Recurrent(paddle.nn.Layer):
        def forward(self, x):
            y = x * 2 if x.sum() > 0 else x - 1
            for step in range(paddle.shape(x)[0]):
                y[step] = y[step - 1] + x[step]
            return {"all": y, "last": y[-1]}

    layer = Recurrent()
    compiled = poros.compile(layer, (dynamic_input((2, 3, 6), 4),))
    for x in (normal(4, 4).abs(), -normal(5, 4).abs()):
        expected = layer(paddle.to_tensor(x.numpy()))
        assert_matches(compiled(x), (expected["all"].numpy(), expected["last"].numpy()))


def test_what_saving_changes_in_a_live_layer_is_caught(paddle):
    class WritesThroughAView(paddle.nn.Layer):
        def forward(self, x):
            y = x * 2
            y.reshape([-1])[0] = 100.0
            return y + 1

    with pytest.raises(poros.PorosError, match="differs"):
        poros.compile(WritesThroughAView(), (normal(2, 3),))


def test_a_live_layer_that_cannot_be_saved(paddle):
    with pytest.raises(poros.PorosError, match=r"paddle.jit.save cannot save Linear"):
        poros.compile(paddle.nn.Linear(4, 4), (normal(2, 4), normal(2, 4)))


@pytest.fixture
def legacy_model(paddle, tmp_path):
    """Its weights file holds a variable that no op uses, which translation drops."""
    model = tmp_path / "old.pdmodel"
    with recordings._static(paddle, model) as executor:
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup):
            second, first = (paddle.static.data(name, [-1, 3, 3, 3]) for name in "ba")
            y = paddle.static.nn.conv2d(first - second, 3, 1)[:, :2, :, 1:]
            y = paddle.static.nn.batch_norm(y, is_test=True).reshape([paddle.shape(first)[0], -1])
            paddle.static.create_parameter([2], "float32", name="a_unused")
        executor.run(startup)
        paddle.static.io.prepend_feed_ops(program, ["a", "b"])
        paddle.static.io.append_fetch_ops(program, [y.name])
        model.write_bytes(program.desc.serialize_to_string())
        stored = program.all_parameters()
        paddle.static.save_vars(executor, str(tmp_path), program, stored, None, "old.pdiparams")
    feeds = [[normal(batch, 3, 3, 3, seed=seed) for seed in (1, 2)] for batch in (1, 4)]
    return Recording(model, run_model(paddle, model, feeds))


def test_a_legacy_model(legacy_model):
    images = dynamic_input((1, 2, 4), 3, 3, 3, names={0: "batch"})
    assert_matches_paddle(check(legacy_model.model.parent, (images, images)), legacy_model)


def test_a_legacy_model_translated_for_a_machine_without_paddle(legacy_model, tmp_path):
    target = tmp_path / "new" / "net.json"
    translate_command([str(legacy_model.model), str(target)])
    runs_as_paddle(target, legacy_model)
    with pytest.raises(SystemExit, match="is free"):
        translate_command([str(legacy_model.model), str(legacy_model.model.with_suffix(".json"))])


@pytest.mark.parametrize("content", [b"", b"not a protobuf"])
def test_a_damaged_legacy_model(paddle, tmp_path, content):
    (tmp_path / "old.pdmodel").write_bytes(content)
    with pytest.raises(poros.PorosError, match=r"Paddle cannot translate .*old.pdmodel"):
        load_paddle(tmp_path)


def test_a_legacy_model_without_paddle(tmp_path, monkeypatch):
    monkeypatch.setattr(legacy, "find_spec", lambda _: None)
    (tmp_path / "old.pdmodel").touch()
    with pytest.raises(poros.PorosError, match=r"old.pdmodel .* `pip install paddlepaddle"):
        load_paddle(tmp_path)


@pytest.fixture
def own_rules():
    saved = [(table, dict(table)) for table in (registry.RULES, registry.FOLDS)]
    yield
    for table, entries in saved:
        table.clear()
        table.update(entries)


def test_the_manuals_rule(own_rules):
    def build(paddle, x):
        return paddle.nn.functional.maxout(x, 2)

    case = PaddleCase("maxout", build, (dynamic_input((1, 2, 3), 4, 2, 2),))
    del registry.RULES["pd_op.maxout"]
    with pytest.raises(poros.PorosError, match=r"no rule: pd_op.maxout"):
        load_paddle(record(case).model)
    manual = (ROOT / "docs" / "paddle.md").read_text(encoding="utf-8")
    for block in manual.split("## Writing a rule")[1].split("\n## ")[0].split("```python")[1:]:
        exec(block.split("```")[0], names := {"__name__": "manual"})
    names["test_maxout"]()


def test_a_users_rule_wins_even_over_folding(own_rules):
    def build(paddle, x):
        return x * (paddle.shape(x)[0] + paddle.shape(x)[0]).cast("float32")

    model = record(PaddleCase("twice-the-size", build, (torch.ones(3),))).model
    poros.paddle_rule("pd_op.add")(lambda x, y: x * y)
    assert load_paddle(model).traceable(torch.ones(3)).tolist() == [9, 9, 9]


def test_a_recording_replays_without_paddle(small, monkeypatch):
    monkeypatch.setenv(recordings.REPLAY, os.fspath(small.model.parents[1]))
    monkeypatch.setitem(sys.modules, "paddle", None)
    replayed = record(PaddleCase("small", build=None, inputs=()))
    runs_as_paddle(replayed.model, replayed)
    assert len(replayed.runs) == 3
    with pytest.raises(poros.PorosError, match="never-made is not recorded"):
        record(PaddleCase("never-made", build=None, inputs=()))
    monkeypatch.delenv(recordings.REPLAY)
    with pytest.raises(poros.PorosError, match=r"needs Paddle; .* POROS_PADDLE_REPLAY"):
        record(PaddleCase("small", build=None, inputs=()))


def test_a_saved_model_needs_no_paddle_file_and_takes_weights_by_their_names(
    small, model, tmp_path
):
    poros.compile(model, (dynamic_input((1, 2, 3), 2, 5, 5),)).save(tmp_path / "small.poros")
    weights = load_source(model).weights
    model.unlink()
    loaded = poros.load(tmp_path / "small.poros")
    assert_matches_paddle(loaded, small)
    loaded.load_weights({name: torch.zeros_like(value) for name, value in weights.items()})
    assert not loaded(*small.runs[0].inputs).any()


def test_weights_as_paddleslim_stores_them(tmp_path):
    stored = {"w": torch.tensor([-128, 5], dtype=torch.int8), "w@scale": torch.tensor([[1.0, 2]])}
    write_weights(tmp_path / "m.pdiparams", stored)
    declared = [Parameter(name, torch.float32, (2,)) for name in stored]
    wanted = {"w": torch.tensor([-128.0, 5]), "w@scale": torch.tensor([1.0, 2])}
    torch.testing.assert_close(read_weights(tmp_path / "m.json", declared), wanted)
