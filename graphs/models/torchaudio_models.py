"""torchaudio's models, and the transforms that usually go before them."""

from collections.abc import Callable
from typing import Any

import torch
from torchaudio import models, transforms
from torchaudio.models.squim.subjective import Predictor

from graphs.models.case import Case, padding_mask
from graphs.models.weights import cut

_ENCODER = {
    "extractor_conv_layer_config": [(16, 10, 5), (16, 3, 2), (16, 2, 2)],
    "extractor_conv_bias": False,
    "encoder_embed_dim": 32,
    "encoder_pos_conv_kernel": 16,
    "encoder_pos_conv_groups": 2,
    "encoder_num_layers": 2,
    "encoder_num_heads": 2,
    "encoder_ff_interm_features": 32,
    "aux_num_out": None,
    **dict.fromkeys(("encoder_projection_dropout", "encoder_attention_dropout"), 0.0),
    **dict.fromkeys(("encoder_ff_interm_dropout", "encoder_dropout", "encoder_layer_drop"), 0.0),
}


def _wav2vec2(make: Any = models.wav2vec2_model, is_large: bool = False, **more: Any) -> Any:
    mode = "layer_norm" if is_large else "group_norm"
    return make(extractor_mode=mode, encoder_layer_norm_first=is_large, **_ENCODER, **more)


def _transducer() -> Any:
    widths = (
        "encoding_dim",
        "time_reduction_input_dim",
        "transformer_ffn_dim",
        "symbol_embedding_dim",
    )
    return models.emformer_rnnt_model(
        **dict.fromkeys((*widths, "input_dim", "num_symbols"), 16),
        **dict.fromkeys(
            ("time_reduction_stride", "transformer_num_heads", "right_context_length"), 2
        ),
        **dict.fromkeys(("transformer_num_layers", "num_lstm_layers"), 1),
        **dict.fromkeys(("transformer_dropout", "lstm_dropout"), 0.0),
        segment_length=16,
        transformer_activation="gelu",
        transformer_left_context_length=4,
        transformer_max_memory_size=0,
        transformer_weight_init_scale_strategy="depthwise",
        transformer_tanh_on_mem=True,
        lstm_layer_norm=True,
        lstm_layer_norm_epsilon=1e-3,
    )


def _tacotron2() -> Any:
    widths = "symbol_embedding_dim", "encoder_embedding_dim", "decoder_rnn_dim", "attention_rnn_dim"
    model = models.Tacotron2(
        **dict.fromkeys((*widths, "prenet_dim", "postnet_embedding_dim", "n_mels"), 16),
        encoder_n_convolution=1,
        postnet_n_convolution=2,
    )
    # Its prenet drops values at random in eval mode too, which no two runs could agree on.
    model.decoder.prenet = torch.nn.Sequential(*model.decoder.prenet.layers, torch.nn.ReLU())
    return model


def _waves(step: int, *channels: int) -> Callable[[int, int], Any]:
    return lambda batch, n: (torch.randn(batch, *channels, step * n),)


def _tones(batch: int, n: int) -> Any:
    """All noise gets the same score."""
    return (torch.sin(torch.rand(batch, 1) * 3 * torch.arange(40 * n)),)


def _frames(batch: int, n: int, extra: int = 0) -> Any:
    """Features, and the length of each row."""
    return torch.randn(batch, n + extra, 16), padding_mask(batch, n).sum(1)


def _tokens(batch: int, n: int) -> Any:
    return torch.randint(16, (batch, n)), torch.full((batch,), n)


_MODELS: dict[str, tuple[Callable[[], Any], Callable[[int, int], Any]]] = {
    "Conformer": (lambda: models.Conformer(16, 2, 32, 1, 7), _frames),
    "ConvTasNet": (lambda: models.ConvTasNet(2, 16, 32, 3, 16, 32, 2, 1), _waves(50, 1)),
    "DeepSpeech": (lambda: models.DeepSpeech(16, 32), lambda b, n: (torch.randn(b, 1, n, 16),)),
    "Emformer": (
        lambda: models.Emformer(16, 2, 32, 1, 8, right_context_length=1),
        lambda batch, n: _frames(batch, n, extra=1),
    ),
    "HDemucs": (
        lambda: models.HDemucs(["voice", "rest"], channels=8, nfft=64, depth=3, norm_starts=1),
        _waves(100, 2),
    ),
    "HuBERT": (lambda: _wav2vec2(is_large=True), _waves(40)),
    "RNNT": (_transducer, lambda batch, n: (*_frames(batch, n, extra=2), *_tokens(batch, 3))),
    "SquimObjective": (
        lambda: models.squim_objective_model(16, 16, 16, 2, 16, 1, "LSTM", 7),
        _tones,
    ),
    "SquimSubjective": (
        lambda: models.SquimSubjective(_wav2vec2(), torch.nn.Linear(32, 8), Predictor(16, 5)),
        lambda batch, n: (torch.randn(batch, 40 * n), torch.randn(batch, 40 * n)),
    ),
    "Tacotron2": (
        _tacotron2,
        lambda batch, n: (*_tokens(batch, n), torch.randn(batch, 16, 3), torch.full((batch,), 3)),
    ),
    "Wav2Letter": (lambda: cut(models.Wav2Letter(10, "mfcc", 13)), _waves(4, 13)),
    "Wav2Vec2": (_wav2vec2, _waves(40)),
    "WaveRNN": (
        lambda: models.WaveRNN([2, 2], 16, 4, 1, 16, 16, 3, 16, 16, 16),
        lambda batch, n: (torch.randn(batch, 1, 4 * (n - 2)), torch.randn(batch, 1, 16, n)),
    ),
    "WavLM": (
        lambda: _wav2vec2(models.wavlm_model, encoder_num_buckets=32, encoder_max_distance=80),
        _waves(40),
    ),
    "MelSpectrogram": (lambda: transforms.MelSpectrogram(n_fft=64, n_mels=8), _waves(40)),
    "MFCC": (lambda: transforms.MFCC(n_mfcc=4, melkwargs={"n_fft": 64, "n_mels": 8}), _waves(40)),
    "Resample": (lambda: transforms.Resample(48_000, 32_000), _waves(40)),
}


def names() -> list[str]:
    return list(_MODELS)


def cases(name: str) -> list[Callable[[], Case]]:
    make, arguments = _MODELS[name]
    return [lambda: Case(make(), arguments)]
