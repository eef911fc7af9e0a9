"""One `paddle.vision` model of each family, with seeded weights and calibrated batch norm."""

import math
import zlib
from typing import NamedTuple

import numpy as np
import torch

from graphs.paddle.samples import normal
from poros_py.frontends.paddle.params import write_weights
from poros_py.frontends.paddle.reader import read_program
from poros_py.testing.paddle import load_recording, recorded, run_model, save_runs


class Family(NamedTuple):
    size: int = 64
    channels: int = 3


FAMILIES = {
    "LeNet": Family(28, channels=1),
    "alexnet": Family(224),
    "vgg11": Family(224),
    "resnet18": Family(),
    "resnext50_32x4d": Family(),
    "wide_resnet50_2": Family(),
    "mobilenet_v1": Family(),
    "mobilenet_v2": Family(),
    "mobilenet_v3_small": Family(),
    "squeezenet1_1": Family(),
    "shufflenet_v2_x0_25": Family(),
    "shufflenet_v2_swish": Family(),
    "densenet121": Family(),
    "googlenet": Family(224),
    "inception_v3": Family(107),
}
BATCHES = (1, 2)


def seeded(name, shape):
    """Depends on nothing but the name, so that a recording need not hold the weights."""
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, dtype=np.float32)
    if len(shape) == 1:
        return values + 0.5 if name.startswith("batch_norm") else values - 0.5
    inputs = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    values -= 0.5
    values *= math.sqrt(24 / inputs)
    return values


def images(family, batch):
    """Coarse patterns, which reach the last layers where noise would be averaged away."""
    pattern = normal(batch, family.channels, 8, 8, seed=batch)
    return torch.nn.functional.interpolate(pattern, family.size)


def record_family(name, folder):
    """The recording, with its model made whole again in `folder`."""
    family = FAMILIES[name]

    def write(paddle, target):
        with paddle.utils.unique_name.guard():
            model = getattr(paddle.vision.models, name)(num_classes=10)
        for parameter in model.parameters():
            parameter.set_value(seeded(parameter.name, parameter.shape))
        # Untrained statistics let the signal die out, and then any result would pass.
        norms = [layer for layer in model.sublayers() if hasattr(layer, "_variance")]
        for norm in norms:
            norm._momentum = 0.0
        if norms:
            with paddle.no_grad():
                model(paddle.to_tensor(images(family, 8).numpy()))
        model.eval()
        spec = paddle.static.InputSpec([None, family.channels, family.size, family.size])
        paddle.jit.save(model, str(target / "model"), input_spec=[spec])
        feeds = [[images(family, batch)] for batch in BATCHES]
        save_runs(target, run_model(paddle, target / "model.json", feeds))
        statistics = [each for norm in norms for each in (norm._mean, norm._variance)]
        calibrated = {each.name: torch.from_numpy(each.numpy()) for each in statistics}
        torch.save(calibrated, target / "statistics.pt")
        (target / "model.pdiparams").unlink()

    source = recorded(f"vision-{name}", write)
    recording = load_recording(source)
    model = folder / "model.json"
    model.write_bytes(recording.model.read_bytes())
    weights = {
        parameter.name: torch.from_numpy(seeded(parameter.name, parameter.shape))
        for parameter in read_program(model).parameters.values()
    }
    weights |= torch.load(source / "statistics.pt", weights_only=True)
    write_weights(model.with_suffix(".pdiparams"), weights)
    return recording._replace(model=model)
