"""What the rules for cutting a `transformers` configuration get wrong, by architecture."""

from typing import Any

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_VISUAL_TOKENS = {f"<|visual token {n:06}|>": n for n in range(128)}

GIVEN: dict[str, dict[str, Any]] = {
    "dots3_note_text": {"use_sliding_window": False},
    "emu3": {"vocabulary_map": {"<image>": 101, "<|extra_200|>": 102, **_VISUAL_TOKENS}},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
"""Arguments of the configuration, where its defaults make no model."""

AFTERWARDS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "depth_pro": {
        "patch_size": 16,
        "intermediate_hook_ids": [0, 0],
        "intermediate_feature_dims": [8, 8],
        "scaled_images_feature_dims": [8, 8, 8],
        "merge_padding_value": 1,
        **{f"{x}_model_config.image_size": 16 for x in ("image", "patch", "fov")},
        **{f"{x}_model_config.patch_size": 2 for x in ("image", "patch", "fov")},
    },
    "dots3_note_text": {"head_dim": 32, "qk_nope_head_dim": 24},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1] * 4, "embed_dim": 4},
    "gemma4_audio": {"subsampling_conv_channels": [80, 8]},
    "mimi": {"upsample_groups": 32, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "neucodec": {"encoder_hidden_size": 2, "quantization_dim": 64},
    "pe_video_encoder": {"vision_config.architecture": "test_vit"},
    "qwen4_exp_text": {
        **dict.fromkeys(("indexer_n_heads", "indexer_compress_ratio"), 2),
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
    },
    "sam3_tracker": {
        "vision_config.backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "prompt_encoder_config.image_size": 56,
    },
    "wavtokenizer": {"codebook_dim": 32, "decoder_attention_num_groups": 2},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
}
"""Fields to set once it is cut, also where it is part of another. A dot leads into a part."""

PARTS = {"musicgen": "decoder", "musicgen_melody": "decoder"}
"""Base models that take one part of their architecture's configuration."""
