"""Whole models as PaddleDetection, PaddleSeg, PaddleOCR and PaddleSlim export them.

`POROS_PADDLE_MODELS` names a folder with one folder for each model. A recording holds neither the
images nor any weight that is a multiple of `seeded`, so it is small enough to carry anywhere.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import torch

import poros_py as poros
from graphs.paddle.vision import seeded
from poros_py.frontends.paddle.legacy import convert
from poros_py.frontends.paddle.params import read_weights, write_weights
from poros_py.frontends.paddle.reader import read_program
from poros_py.testing.paddle import REPLAY, Recording, Run, is_replaying, recorded, run_model

MODELS = "POROS_PADDLE_MODELS"
_PREFIX = "exported-"
# The batch, height and width of each run, where the model leaves them open.
_SIZES = ((1, 128, 160), (2, 160, 192))


def names():
    if is_replaying():
        folders = Path(os.environ[REPLAY]).glob(f"{_PREFIX}*")
    else:
        folders = Path(os.environ[MODELS]).glob("*/") if MODELS in os.environ else ()
    return sorted(folder.name.removeprefix(_PREFIX) for folder in folders)


def images(batch, height, width):
    """Patterns at three scales: noise alone would be averaged away before the last layers."""
    generator, total = np.random.default_rng(batch), 0
    for cell, share in ((37, 0.7), (9, 0.6), (1, 0.3)):
        coarse = generator.normal(size=(batch, 3, height // cell + 1, width // cell + 1))
        total += share * coarse.repeat(cell, 2).repeat(cell, 3)[..., :height, :width]
    return torch.from_numpy(total.astype(np.float32))


def feeds(program):
    """One image, and then two, with the other inputs that PaddleDetection's models take."""
    (image,) = (each for each in program.inputs if len(each.shape) == 4)
    for sizes in _SIZES:
        fixed = (image.shape[0], *image.shape[2:])
        batch, height, width = (a or b for a, b in zip(fixed, sizes, strict=True))
        given = {
            image.name: images(batch, height, width),
            "im_shape": torch.tensor([[height, width]] * batch, dtype=torch.float32),
            "scale_factor": torch.tensor([[0.5, 0.75], [1.25, 1]])[:batch],
        }
        yield [given[each.name] for each in program.inputs]


def ranges(recording):
    """Inputs that cover both runs."""
    pairs = zip(recording.runs[0].inputs, recording.runs[-1].inputs, strict=True)
    return tuple(
        poros.Input(min=a.shape, opt=a.shape, max=b.shape, example=a, names={0: "batch"})
        for a, b in pairs
    )


def record_model(name, folder):
    """The recording, with its model made whole again in `folder`."""

    def write(paddle, target):
        source, model = Path(os.environ[MODELS], name), target / "model.json"
        (original,) = [*source.glob("*.pdmodel")] or source.glob("*.json")
        if original.suffix == ".pdmodel":
            convert(original, model)
        else:
            shutil.copy(original, model)
            shutil.copy(original.with_suffix(".pdiparams"), model.with_suffix(".pdiparams"))
        program = read_program(model)
        weights = read_weights(model, program.parameters.values(), program.unused)
        outputs = [run.outputs for run in run_model(paddle, original, list(feeds(program)))]
        model.with_suffix(".pdiparams").unlink()
        thin = {key: _factor(key, weight) or weight for key, weight in weights.items()}
        torch.save({"weights": thin, "outputs": outputs}, target / "thin.pt")

    source = recorded(_PREFIX + name, write)
    model = Path(shutil.copy(source / "model.json", folder))
    program, saved = read_program(model), torch.load(source / "thin.pt", weights_only=True)
    weights = saved["weights"]
    for each in program.parameters.values():
        if isinstance(weights[each.name], float):
            weights[each.name] *= torch.from_numpy(seeded(each.name, each.shape))
    write_weights(model.with_suffix(".pdiparams"), weights)
    runs = zip(feeds(program), saved["outputs"], strict=True)
    return Recording(model, [Run(*run) for run in runs])


def _factor(name, weight):
    """The number by which `seeded` must be multiplied to give the weight, to float32's rounding."""
    if weight.dim() < 2 or weight.dtype != torch.float32:
        return None
    base = torch.from_numpy(seeded(name, tuple(weight.shape))).double()
    factor = float(((weight * base).sum() / base.square().sum()).float())
    return factor if torch.allclose(base * factor, weight.double(), rtol=3e-7, atol=0) else None
