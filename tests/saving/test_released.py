"""What a release saved, and what it made public, still works."""

import inspect
import json
import lzma
import pickle
from importlib import import_module
from pathlib import Path

import pytest
import typer.main

import poros_py as poros
from poros_py.testing import assert_matches
from tests.saving.released import CASES
from tests.saving.sources import Version1
from tests.saving.test_round_trip import assert_behaves_as

FOLDER = Path(__file__).with_name("version1")
MODULES = ("", ".compat", ".network", ".testing", ".testing.paddle", ".simulator")


def unpacked(name):
    return lzma.decompress((FOLDER / name).read_bytes())


def loaded(name, tmp_path):
    (path := tmp_path / "old.poros").write_bytes(unpacked(f"{name}.poros.xz"))
    return poros.load(path)


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_file_keeps_its_overrides_and_its_plans(name, tmp_path, built):
    model, _, options, x = CASES[name]
    old = loaded(name, tmp_path)
    old.save(tmp_path / "new.poros")
    for each in (old, poros.load(tmp_path / "new.poros")):
        report = each.report
        assert_matches(each(x), model(x), max_error=1e-5 if name == "loop" else 5e-3)
        assert report.engines and report.agreement
        assert not report.rewrites  # Tuning turned off the two that apply.
        assert bool(report.kept_in_float32) == (name == "repaired")
        assert len(report.fallbacks) == len(options.get("torch_ops", ()))
    # A true-float32 matmul is other layers by now.
    assert name == "repaired" or not built or not poros.network.trt.__version__.startswith("1.6.1.")


def test_a_version_1_file_from_a_gpu_with_variants_and_state(tmp_path):
    assert_behaves_as(loaded("variants", tmp_path), Version1())


def test_a_pickle_of_version_1():
    model, _, _, x = CASES["tuned"]
    assert_matches(pickle.loads(unpacked("pickled.xz"))(x), model(x), max_error=5e-3)


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (bool, int, float, str, tuple, type(None))
    return [
        [x.name, x.kind.name, repr(x.default) if type(x.default) in plain else x.default is x.empty]
        for x in found
    ]


def public_interface():
    """Each public name with its parameters, and each command with its flags."""
    found = {"CompiledModel": import_module("poros_py.compiled").CompiledModel}
    found["Report"] = import_module("poros_py.report").Report
    for module in (import_module(f"poros_py{each}") for each in MODULES):
        found |= {
            f"{module.__name__}.{x}": getattr(module, x) for x in getattr(module, "__all__", ())
        }
    for name, kind in list(found.items()):
        for base in getattr(kind, "__mro__", ()):
            if base.__module__.startswith("poros_py"):
                found |= {f"{name}.{x}": getattr(kind, x) for x in vars(base) if x[0] != "_"}
    del found["CompiledModel"]  # Its methods are public, but only poros_py makes one.
    interface = {name: parameters(each) for name, each in found.items()}
    for name, command in typer.main.get_command(import_module("poros_py.cli").app).commands.items():
        interface |= {f"poros {name} {flag}": [] for each in command.params for flag in each.opts}
    return interface


def test_the_public_interface_only_grows():
    now = public_interface()
    for name, released in json.loads((FOLDER / "interface.json").read_text()).items():
        assert name in now
        by_name = {each[0]: each for each in now[name]}
        for position, (parameter, kind, default) in enumerate(released):
            if not kind.startswith("VAR_"):
                assert by_name[parameter][2] == default or default is True, (name, parameter)
            if kind.startswith("POSITIONAL"):
                assert now[name][position][:2] == [parameter, kind], (name, parameter)
        added = [by_name[each] for each in by_name.keys() - {x[0] for x in released}]
        assert all(x[2] is not True or x[1].startswith("VAR_") for x in added), name
