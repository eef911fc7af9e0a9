"""Arguments for a `transformers` model, from the names of its `forward`'s parameters."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphs.models.case import MAX, MIN, call, padding_mask
from graphs.models.transformers_configs import WORDS

Maker = Callable[[int, int], dict[str, Any]]
_MAX_PLACEHOLDERS = 300


def input_makers(model: Any, is_whole: bool) -> tuple[Maker, str]:
    """The first way of making arguments that the model accepts, and what it leaves out."""
    takes = set(inspect.signature(model.forward).parameters)
    media = [*_images(model.config, takes), *_sounds(model.config, takes)]
    if "input_ids" not in takes:
        return _first_accepted(model, [*media, *_others(model.config, takes)], takes), ""
    if not is_whole or not media:
        return _completed(_text(model.config, takes), takes), "text only" if media else ""
    errors = []
    for medium in media:
        try:
            return _with_text(model, medium, takes), ""
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _first_accepted(model: Any, makers: list[Maker], takes: set[str]) -> Maker:
    errors: list[Exception] = []
    for maker in (_completed(each, takes) for each in makers):
        try:
            call(model, maker(*MIN))
            return maker
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("the sweep has no recipe for its inputs")


def _field(config: Any, *names: str, default: Any = None) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def token_ids(*shape: int) -> torch.Tensor:
    return torch.randint(WORDS.start, WORDS.stop, shape)


def _completed(maker: Maker, takes: set[str]) -> Maker:
    """Adds the decoder's tokens."""
    if "decoder_input_ids" not in takes:
        return maker
    return lambda batch, n: (
        maker(batch, n) | {"decoder_input_ids": token_ids(batch, n - 1) % 20 + 4}
    )


def _text(
    config: Any, takes: set[str], placeholders: int = 0, token: int = 0, rows: Any = None
) -> Maker:
    """Padded tokens. The first `rows` rows hold placeholders for an image or a sound."""

    def make(batch: int, length: int) -> dict[str, Any]:
        length += placeholders
        ids = token_ids(batch, length) % min(
            _field(config, "vocab_size", default=WORDS.stop), WORDS.stop
        )
        ids[:rows, 1 : 1 + placeholders] = token
        made = {"input_ids": ids, "attention_mask": padding_mask(batch, length)}
        if "bbox" in takes:
            made["bbox"] = torch.randint(0, 100, (batch, length, 4)).sort().values
        if placeholders:
            made["mm_token_type_ids"] = (ids == token).long()
        if "visual_feats" in takes:
            made["visual_feats"] = torch.randn(batch, 3, config.visual_feat_dim)
            made["visual_pos"] = torch.rand(batch, 3, 4)
        if "qformer_input_ids" in takes:
            made["qformer_input_ids"] = token_ids(batch, 3)
        return {name: value for name, value in made.items() if name in takes}

    return make


def _with_text(model: Any, medium: Maker, takes: set[str]) -> Maker:
    """Finds how many placeholders the medium needs. The model's error usually tells."""
    config, sample = model.config, medium(*MIN)
    kind = "image" if any("pixel" in name for name in sample) else "audio"
    token = _field(config, f"{kind}_token_id", f"{kind}_token_index")
    rows = 1 if len(next(iter(medium(*MAX).values()))) == len(next(iter(sample.values()))) else None

    def maker(count: int) -> Maker:
        text = _text(config, takes, count, token or 0, rows)
        return _completed(lambda batch, n: text(batch, n) | medium(batch, MIN.length), takes)

    first = 0 if token is None else 1
    try:
        call(model, maker(first)(*MIN))
        return maker(first)
    except Exception as error:
        numbers = [int(n) for n in re.findall(r"\d+", str(error))] if first else []
        width = _field(config.get_text_config(), "hidden_size", default=1)
        for count in dict.fromkeys([*numbers, *(n // width for n in numbers)]):
            if 1 < count <= _MAX_PLACEHOLDERS:
                with contextlib.suppress(Exception):
                    call(model, maker(count)(*MIN))
                    return maker(count)
        raise


def _pair(value: Any) -> tuple[int, int]:
    return tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)


def _images(config: Any, takes: set[str]) -> Iterator[Maker]:
    vision = _field(config, "vision_config", default=config)
    vision = _field(getattr(config, "encoder", None), "vision_config", default=vision)
    patch = _pair(_field(vision, "patch_size", default=16))[0]
    channels = _field(vision, "num_channels", default=3)
    if grid := next((x for x in ("grid_thw", "image_grid_thw") if x in takes), None):
        yield from _packed_images(vision, takes, grid, patch)
        return
    name = next((x for x in ("pixel_values", "pixel_values_videos") if x in takes), None)
    if name is None and config.model_type != "vjepa2":
        return
    sides = [_pair(_field(vision, "image_size", "img_size", "crop_size", default=64)), (128, 128)]
    frames = _field(vision, "num_frames", "frames_per_clip", default=2)
    for side in dict.fromkeys(x for x in sides if type(x[0]) is int and x[0] <= 512):
        for lead in dict.fromkeys([(), (1,), (2,), (frames,)]):

            def make(batch: int, _: int, side: Any = side, lead: Any = lead) -> dict[str, Any]:
                made = {name: torch.randn(batch, *lead, channels, *side)}
                if "image_sizes" in takes and (lead or config.model_type != "llava"):
                    made["image_sizes"] = torch.tensor([side] * batch)
                if "noise" in takes:
                    unit = _field(config, "masked_unit_size", default=[1])[0]
                    made["noise"] = torch.rand(batch, side[0] * side[1] // (patch * unit) ** 2)
                if "input_points" in takes:
                    made["input_points"] = torch.rand(batch, 1, 2, 2) * side[0]
                if "task_inputs" in takes:
                    made["task_inputs"] = torch.randn(batch, config.task_seq_len)
                if "prompt_masks" in takes:
                    made[name] = made[name][..., : side[0] // 2, :]
                    made["prompt_pixel_values"] = torch.randn_like(made[name])
                    made["prompt_masks"] = torch.randn_like(made[name])
                return made

            yield make
    if "spatial_shapes" in takes:
        yield lambda batch, _: {
            "pixel_values": torch.randn(batch, 16, channels * patch**2),
            "pixel_attention_mask": torch.ones(batch, 16, dtype=torch.long),
            "spatial_shapes": torch.tensor([[4, 4]] * batch),
        }
    if positions := next(
        (x for x in ("pixel_position_ids", "image_position_ids") if x in takes), None
    ):
        side = _field(vision, "model_patch_size", default=patch)
        yield lambda batch, _: {
            "pixel_values": torch.rand(batch, 36, 3 * side**2),
            positions: torch.cartesian_prod(*[torch.arange(6)] * 2).expand(batch, -1, -1).clone(),
        }


def _packed_images(vision: Any, takes: set[str], grid: str, patch: int) -> Iterator[Maker]:
    """Images as one list of patches. With text there is one image, and else one for each batch."""
    name = "pixel_values" if "pixel_values" in takes else "hidden_states"
    frames = _field(vision, "temporal_patch_size", "patch_temporal", default=1)
    for shape in [
        (3 * frames * patch**2,),
        (3 * patch**2,),
        (3, patch, patch),
        (frames, patch, patch, 3),
    ]:

        def make(batch: int, _: int, shape: Any = shape) -> dict[str, Any]:
            count = 1 if "input_ids" in takes else batch
            made = {name: torch.randn(16 * count, *shape), grid: torch.tensor([[1, 4, 4]] * count)}
            return made | {
                x: torch.full((count,), 2) for x in takes & {"merge_sizes", "image_merge_sizes"}
            }

        yield make


def _sounds(config: Any, takes: set[str]) -> Iterator[Maker]:
    audio = _field(config, "audio_config", "encoder_config", default=config)
    masks = ("input_features_mask", "feature_attention_mask")
    mask = next((x for x in masks if x in takes), None)
    if mask is None and "attention_mask" in takes and "input_ids" not in takes:
        mask = "attention_mask"
    if "input_features" in takes and "input_values" not in takes:
        names = ("feature_projection_input_dim", "input_feat_per_channel", "input_dim")
        bins = _field(audio, *names, "num_mel_bins", "input_feat_size", "feature_size", default=80)
        fixed = 2 * _field(audio, "max_source_positions", default=50)

        def make(name: Any, frames: Any, is_time_last: bool, batch: int, n: int) -> Any:
            features = torch.randn(batch, frames or 8 * n, bins)
            made = {name: padding_mask(*features.shape[:2])} if name else {}
            return {"input_features": features.mT.contiguous() if is_time_last else features} | made

        lengths = (None, min(fixed, 3000), 100)
        for layout in itertools.product(dict.fromkeys([mask, None]), lengths, (False, True)):
            yield functools.partial(make, *layout)
    if {"input_features", "input_values"} <= takes:
        yield lambda batch, n: {
            "input_values": torch.randn(batch, 1, 320 * n),
            "input_features": torch.randn(batch, n, 160),
        }
    if "input_values" in takes:
        if "max_length" in vars(config) and "num_mel_bins" in vars(config):
            shape = config.max_length, config.num_mel_bins
            yield lambda batch, _: {"input_values": torch.randn(batch, *shape)}
        for step in (320, 1920):
            yield lambda batch, n, step=step: {"input_values": torch.randn(batch, step * n)}
            yield lambda batch, n, step=step: {"input_values": torch.randn(batch, 1, step * n)}


def _others(config: Any, takes: set[str]) -> Iterator[Maker]:
    """Time series, and models that take another model's hidden states."""
    if "past_time_features" in takes:
        steps = config.context_length + max(config.lags_sequence)
        yield lambda batch, _: {
            "past_values": torch.randn(batch, steps),
            "past_time_features": torch.randn(batch, steps, config.num_time_features),
            "past_observed_mask": padding_mask(batch, steps).float(),
            "future_values": torch.randn(batch, config.prediction_length),
            "future_time_features": torch.randn(
                batch, config.prediction_length, config.num_time_features
            ),
        }
    elif "past_values_padding" in takes:
        yield (
            lambda batch, n: (
                {
                    "past_values": torch.randn(batch, 4 * config.patch_length),
                    "past_values_padding": 1 - padding_mask(batch, 4 * config.patch_length).flip(1),
                }
                | ({"freq": torch.randint(3, (batch, 1))} if "freq" in takes else {})
            )
        )
    elif "past_values" in takes:
        shape = config.context_length, config.num_input_channels
        yield lambda batch, _: {"past_values": torch.randn(batch, *shape)}
    if "returns_to_go" in takes:
        yield lambda batch, n: {
            "states": torch.randn(batch, n, config.state_dim),
            "actions": torch.randn(batch, n, config.act_dim),
            "returns_to_go": torch.randn(batch, n, 1),
            "timesteps": token_ids(batch, n),
            "attention_mask": padding_mask(batch, n),
        }
    if "query_embeds" in takes:
        yield lambda batch, n: {
            "query_embeds": torch.randn(batch, 4, config.hidden_size),
            "encoder_hidden_states": torch.randn(batch, n, config.encoder_hidden_size),
        }
    if "audio_mel" in takes:
        yield lambda batch, n: {
            "audio_mel": torch.randn(batch, 8 * n, config.input_feat_size),
            "audio_mel_mask": padding_mask(batch, 8 * n) == 0,
        }
    for name in takes & {"inputs", "latents", "hidden_states"}:
        for width in (
            _field(config, x)
            for x in ("d_model", "latent_dim", "hidden_size", "num_channels", "channels")
        ):
            if width:
                yield lambda batch, n, x=name, width=width: {x: torch.randn(batch, n, width)}
                yield lambda batch, n, x=name, width=width: {
                    x: torch.randn(batch, width, n * (3200 if width == 1 else 1))
                }
