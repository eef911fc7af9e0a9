"""What the rules for cutting a `transformers` configuration get wrong, by architecture."""

from typing import Any

GIVEN: dict[str, dict[str, Any]] = {
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
"""Arguments of the configuration, where its defaults make no model."""

AFTERWARDS: dict[str, dict[str, Any]] = {
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "gemma4_audio": {"subsampling_conv_channels": [80, 8]},
    "wavtokenizer": {"codebook_dim": 32, "decoder_attention_num_groups": 2},
}
"""Fields to set once it is cut. A dot leads into a part's configuration."""
