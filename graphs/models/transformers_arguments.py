"""Arguments for the `transformers` architectures whose parameters' names do not tell them."""

from collections.abc import Callable
from typing import Any

import torch

from graphs.models.case import padding_mask
from graphs.models.transformers_inputs import token_ids

Recipe = Callable[[Any, int, int], dict[str, Any]]
"""Takes the configuration, the batch and the length."""

ARGUMENTS: dict[str, Recipe] = {}


def _recipe(*names: str) -> Callable[[Recipe], Recipe]:
    def register(recipe: Recipe) -> Recipe:
        ARGUMENTS.update(dict.fromkeys(names, recipe))
        return recipe

    return register


def _text(batch: int, length: int, *more: int) -> dict[str, Any]:
    return {
        "input_ids": token_ids(batch, length, *more),
        "attention_mask": padding_mask(batch, length),
    }


def _pixels(vision: Any, *lead: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(*lead, 3, vision.image_size, vision.image_size)}


@_recipe("clap")
def _text_and_spectrogram(config: Any, batch: int, length: int) -> dict[str, Any]:
    features = torch.randn(batch, 1, 100, config.audio_config.num_mel_bins)
    return _text(batch, length) | {"input_features": features}


@_recipe("dia")
def _text_and_codes(config: Any, batch: int, length: int) -> dict[str, Any]:
    codes = _text(batch, length - 1, config.decoder_config.num_channels)["input_ids"]
    return _text(batch, length) | {"decoder_input_ids": codes}


@_recipe("kyutai_speech_to_text")
def _codes(config: Any, batch: int, length: int) -> dict[str, Any]:
    return _text(batch, length, 1 + config.num_codebooks)


@_recipe("idefics")
def _text_that_attends_to_an_image(config: Any, batch: int, length: int) -> dict[str, Any]:
    seen = {"image_attention_mask": padding_mask(batch, length)[..., None]}
    return _text(batch, length) | _pixels(config.vision_config, batch, 1) | seen


@_recipe("kosmos-2")
def _text_after_an_image(config: Any, batch: int, length: int) -> dict[str, Any]:
    length += config.latent_query_num
    is_image = (torch.arange(length) < config.latent_query_num).repeat(batch, 1).long()
    made = _text(batch, length) | _pixels(config.vision_config, batch)
    return made | {"image_embeds_position_mask": is_image}


@_recipe("sam2")
def _image_and_points(config: Any, batch: int, _: int) -> dict[str, Any]:
    prompts = config.prompt_encoder_config
    points = torch.rand(batch, 1, 2, 2) * prompts.image_size
    return _pixels(prompts, batch) | {"input_points": points}


@_recipe("speecht5")
def _embeddings(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {
        "input_values": torch.randn(batch, length, config.hidden_size),
        "attention_mask": padding_mask(batch, length),
        "decoder_input_values": torch.randn(batch, length - 1, config.hidden_size),
    }


@_recipe("univnet")
def _spectrogram_and_noise(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {
        "input_features": torch.randn(batch, length, config.num_mel_bins),
        "noise_sequence": torch.randn(batch, length, config.model_in_channels),
    }


@_recipe("vibevoice_acoustic_tokenizer")
def _sound_with_no_noise_added(_: Any, batch: int, length: int) -> dict[str, Any]:
    return {"input_values": torch.randn(batch, 1, 3200 * length), "sample": False}


def _frames(batch: int, length: int, width: int, mask: str) -> dict[str, Any]:
    features = torch.randn(batch, 8 * length, width)
    return {"input_features": features, mask: padding_mask(batch, 8 * length)}


@_recipe("fun_asr_nano_encoder")
def _stacked_frames(config: Any, batch: int, length: int) -> dict[str, Any]:
    width = config.num_mel_bins * config.num_stacked_frames
    return _frames(batch, length, width, "input_features_mask")


@_recipe("granite_speech5_ctc", "granite_speech5_encoder")
def _frames_by_four(config: Any, batch: int, length: int) -> dict[str, Any]:
    encoder = getattr(config, "encoder_config", config)
    return _frames(batch, length, 4 * encoder.num_mel_bins, "attention_mask")


@_recipe("nemotron3_5_transcribe_audio")
def _frames_for_asr(config: Any, batch: int, length: int) -> dict[str, Any]:
    return _frames(batch, length, config.asr_config.num_mel_bins, "input_features_mask")


@_recipe("liquid_codec_encoder")
def _magnitudes_and_phases(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {"input_features": torch.randn(batch, 3 * (config.n_fft // 2 + 1), 6 * length)}


@_recipe("liquid_codec_decoder")
def _latents(config: Any, batch: int, length: int) -> dict[str, Any]:
    return {"latents": torch.randn(batch, config.num_codebooks * config.codebook_dim, length)}


@_recipe("minicpm_ocr_vision", "minicpmv4_7_vision")
def _row_of_patches(config: Any, batch: int, _: int) -> dict[str, Any]:
    row = torch.randn(1, 3, config.patch_size, 16 * batch * config.patch_size)
    return {"pixel_values": row, "target_sizes": torch.tensor([[4, 4]] * batch)}
