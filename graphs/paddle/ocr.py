"""The three trained PP-OCR models, fetched when first needed, on rendered text."""

import shutil

import torch

from examples import ocr
from graphs.paddle.samples import dynamic_input
from poros_py.frontends.paddle.legacy import convert
from poros_py.frontends.paddle.params import read_weights, write_weights
from poros_py.frontends.paddle.reader import read_program
from poros_py.testing.paddle import Run, load_recording, recorded, run_model, save_runs

MODELS = {
    "det": (ocr.DETECTOR, dynamic_input((1, 1, 2), 3, (64, 160, 192), (64, 448, 512))),
    "rec": (ocr.RECOGNISER, dynamic_input((1, 1, 2), 3, 48, (48, 320, 392))),
    "cls": (
        "models/ch_ppocr_mobile_v2_cls_infer/inference.pdmodel",
        # At a height of 32 its last pooling overhangs, which takes a second engine.
        dynamic_input((1, 2, 4), 3, (40, 48, 64), (96, 192, 256)),
    ),
}


def text_images(name, shape):
    """Every second image is upside down."""
    page = ocr.to_tensor(ocr.render(ocr.LINES))
    image = ocr.resized(page if name == "det" else page[:, :, 20:72, 24:344], *shape[2:])
    return torch.cat([image.flip(2, 3) if index % 2 else image for index in range(shape[0])])


def record_model(name):
    """The translated model, with what Paddle makes of the original."""
    path, shapes = MODELS[name]

    def write(paddle, folder):
        original = ocr.fetch_models() / path
        convert(original, folder / "model.json")
        feeds = [[text_images(name, shape)] for shape in (shapes.min, shapes.opt, shapes.max)]
        save_runs(folder, run_model(paddle, original, feeds))

    return load_recording(recorded(f"ocr-{name}", write))


def record_in_float64(name):
    """What Paddle gives for the same inputs when its own rounding is out of the way."""
    single = record_model(name)

    def write(paddle, folder):
        model, text = folder / "model.json", single.model.read_text(encoding="utf-8")
        doubled = text.replace("0.t_f32", "0.t_f64").replace('"float32"', '"float64"')
        model.write_text(doubled, encoding="utf-8")
        weights = read_weights(single.model, read_program(single.model).parameters.values())
        weights_file = model.with_suffix(".pdiparams")
        write_weights(weights_file, {key: weight.double() for key, weight in weights.items()})
        runs = run_model(paddle, model, [[run.inputs[0].double()] for run in single.runs])
        save_runs(folder, [Run([], {k: y.float() for k, y in r.outputs.items()}) for r in runs])
        weights_file.unlink()

    runs = load_recording(recorded(f"ocr-{name}-float64", write)).runs
    pairs = zip(single.runs, runs, strict=True)
    return single._replace(runs=[Run(run.inputs, exact.outputs) for run, exact in pairs])


def record_page():
    """The rendered page and the recogniser's alphabet."""

    def write(paddle, folder):
        ocr.render(ocr.LINES).save(folder / "page.png")
        shutil.copy(ocr.fetch_models() / ocr.ALPHABET, folder / "alphabet.txt")

    folder = recorded("ocr-page", write)
    return folder / "page.png", folder / "alphabet.txt"
