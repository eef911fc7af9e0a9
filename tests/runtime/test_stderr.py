"""What TensorRT's runtime writes to stderr."""

import logging
import os

import torch

import poros_py as poros
from poros_py.runtime.stderr import without_tensorrts_noise
from poros_py.testing import check


def test_tensorrts_noise_is_logged_and_other_lines_stay(caplog, capfd):
    with caplog.at_level(logging.DEBUG, "tensorrt"), without_tensorrts_noise():
        os.write(2, b"mine\nERROR: No valid engine configs returned from heuristics.\n{1}\ntoo\n")
    assert capfd.readouterr().err == "mine\ntoo\n"
    assert "No valid engine configs" in caplog.text


def test_a_python_without_memfd_compiles(monkeypatch, poros_device):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    x = torch.randn(4, 4, device=poros_device)
    torch.testing.assert_close(poros.compile(torch.sin, (x,))(x), x.sin())


def test_a_model_loads_with_no_temporary_folder(monkeypatch, tmp_path, poros_device):
    x = torch.randn(4, 4, device=poros_device)
    check(torch.sin, (x,)).save(tmp_path / "sin.poros")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    torch.testing.assert_close(poros.load(tmp_path / "sin.poros")(x), x.sin())
