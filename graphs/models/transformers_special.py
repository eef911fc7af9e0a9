"""What the rules for cutting a `transformers` configuration get wrong, by architecture."""

from typing import Any

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_VISUAL_TOKENS = {f"<|visual token {n:06}|>": n for n in range(128)}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2}
_FORECAST = {"prediction_length": 8, "context_length": 16, "num_time_features": 2}
_MAMBA = {"mamba_n_heads": 4}  # Its heads share twice the model's width.
_SAM = {
    "vision_config.output_channels": 32,
    "vision_config.num_pos_feats": 16,
    "prompt_encoder_config.image_embedding_size": 4,
}
_SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}

GIVEN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("autoformer", "time_series_transformer"), _FORECAST),
    "informer": _FORECAST | {"attention_type": "full"},  # Its default samples keys at random.
    **{name: {"image_token_index": 101} for name in ("blip-2", "instructblip")},
    "instructblipvideo": {"video_token_index": 101},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "ministral")},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "chameleon": {
        "vocabulary_map": {
            "<image>": 101,
            **{f"IMGIMG{x}Z": n for n, x in enumerate("ABCDEFGHIJ")},
        },
        "vq_config": _SMALL_VQ | {"resolution": 16},
    },
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    },
    "dory": {"initializer_range": 0.4},  # It divides its scales, which we draw near 0.4, by this.
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "funnel": {"block_sizes": [1, 1]},  # Each block halves the length, which may be 4.
    "janus": {"vq_config": _SMALL_VQ},
    "lw_detr": {"projector_scale_factors": [1.0], "d_model": 32},
    "nemotron": {"num_key_value_heads": 2},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "swin2sr": {"embed_dim": 16, "depths": [2], "num_heads": [2], "image_size": 16},
    "timm_backbone": {"backbone": "test_resnet", "use_pretrained_backbone": False},
    "xmod": {"default_language": "en_XX"},
    "dots3_note_text": {"use_sliding_window": False},
    "emu3": {"vocabulary_map": {"<image>": 101, "<|extra_200|>": 102, **_VISUAL_TOKENS}},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
"""Arguments of the configuration, where its defaults make no model."""

AFTERWARDS: dict[str, dict[str, Any]] = {
    **{name: {"text_config.max_position_embeddings": 32} for name in ("owlv2", "owlvit")},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 1009, "global_config.encoder_cross_output_size": 64},
    "clap": {"audio_config.projection_dim": 32},
    "clvp": {"decoder_config.decoder_fixing_codes": (83, 45, 45, 48)},  # Within the vocabulary.
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2] * 4}},
    "cvt": {"depth": [1, 2, 3]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_spark_audio": {"hidden_sizes": [8, 16, 32, 64], "out_hidden_size": 32},
    "sam": _SAM,
    "sam_hq": _SAM | {"mask_decoder_config.vit_dim": 32},
    "sam2": {
        "vision_config.backbone_config.hidden_size": 8,
        "vision_config.backbone_config.image_size": [128, 128],
        "vision_config.backbone_config.embed_dim_per_stage": [8, 16, 32, 64],
        "vision_config.backbone_config.blocks_per_stage": [1, 1, 2, 1],
        "vision_config.backbone_config.global_attention_blocks": [3],
        "vision_config.backbone_channel_list": [64, 32, 16, 8],
        "vision_config.backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
        "vision_config.fpn_hidden_size": 32,
        "prompt_encoder_config.image_size": 128,
    },
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0, "mm_tokens_per_image": 4},
    "xcodec2": {"quantization_dim": 64, "encoder_hidden_size": 2},
    "zamba2": {
        "mamba_headdim": 32,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1],
    },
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
    "ernie4_5_vl_moe": {"text_config.moe_intermediate_size": [32, 16]},
    "gemma4_audio": {"subsampling_conv_channels": [80, 8]},
    "mimi": {"upsample_groups": 32, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemo_speechlm": {
        "text_config.layers_block_type": ["linear_attention", "moe", "full_attention"]
    },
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
