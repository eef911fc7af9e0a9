"""Cuts the default configuration of a `transformers` architecture down, by its fields' names."""

import contextlib
import copy
import functools
import re
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from graphs.models.transformers_special import AFTERWARDS, GIVEN, PARTS

VOCABULARY = 128
WORDS = range(10, 100)
"""The ids that inputs use. Special tokens lie outside."""


class Cut(NamedTuple):
    """`head` is the width of each of two attention heads; None leaves all widths as they are."""

    head: int | None
    layers: int
    cuts_images: bool = True


CUTS = (
    *(Cut(16, 1), Cut(16, 2), Cut(128, 1), Cut(64, 1), Cut(256, 1), Cut(16, 1, False)),
    *(Cut(None, 1), Cut(None, 1, False), Cut(16, 4)),
)
"""In the order in which they are tried. Rotary sections and the like need a head's real width."""

_DEPTH = re.compile(
    r"(\w+_)?(num|n)_(hidden_|decoder_|encoder_|spatial_|temporal_)?layers?|(\w+_)?(en|de)coder_layers"
    r"|depth|[lrx]_layers|layers|resampler_depth|num_self_attends_per_block|num_blocks"
    r"|num_layers_per_stack"
)
_STAGE_DEPTHS = re.compile(
    r"depths?|num_block_repeats|stage_num_blocks|stage_numb_of_layers|block_sizes"
)
_HEADS = re.compile(r"(\w+_)?(n_head|heads)")
_HEAD_WIDTH = re.compile(r"\w*(head_dim|head_size|dim_head|d_head)|d_kv|kv_channels")
_WIDTH = re.compile(
    r"\w*(hidden_size|hidden_dim|embed_dim|emb_dim|embedding_size|embedding_dim|proj(ect(ion)?)?_dim"
    r"|output_dim|lora_rank|intermediate_size|ffn_dim|mlp_dim|dim_feedforward|feedforward_dim)"
    r"|d_model|n_embd|dim|d_ff|dff|dim_ff|d_inner|lru_width|intermediate_size_mlp|hidden_size_\w+"
    r"|d_latents|pooler_output_size|projection_size|feed_forward_size|\w+_linear_units|share_expert_dim"
)
_AT_MOST = {
    r"\w*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|moe_top_k": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window|index_topk": 8,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|(mamba_)?chunk_size": 8,
    r"(ssm_)?state_size|mamba_d_state|num_queries|num_query_tokens|num_conv_pos_embeddings": 16,
    r"num_conv_pos_embedding_groups|num_codebooks|n_codebooks|num_quantizers": 2,
    r"\w*vocab_size(_per_layer_input|_base)?|codebook_size|num_embeddings": VOCABULARY,
    r"max_position_embeddings|n_positions": 1024,
    r"num_filters": 4,
}
_TOKEN = re.compile(r"\w+_token_(id|index)")


def small_config(name: str, cut: Cut) -> PreTrainedConfig:
    config = AutoConfig.for_model(name, **copy.deepcopy(GIVEN.get(name, {})))
    _shrink(config, cut, {})
    return getattr(config, PARTS[name]) if name in PARTS else config


def _shrink(config: PreTrainedConfig, cut: Cut, tokens: dict[int, int]) -> None:
    fields = dict(vars(config))
    changes = _fewer_layers(fields, cut) | _smaller_images(fields, cut)
    # A model in stages derives its widths from each other.
    is_staged = any(isinstance(fields.get(x), list | tuple) for x in ("depths", "hidden_sizes"))
    if cut.head and not is_staged and "backbone_channel_list" not in fields:
        changes |= _narrower(fields, cut.head)
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            _shrink(value, cut, tokens)
        elif _TOKEN.fullmatch(name) and isinstance(value, list):
            changes[name] = [_token(each, tokens) for each in value]
        elif _TOKEN.fullmatch(name) and type(value) is int:
            changes[name] = _token(value, tokens)
        elif type(value) is int:
            limits = (n for pattern, n in _AT_MOST.items() if re.fullmatch(pattern, name))
            if (limit := next(limits, None)) is not None:
                changes[name] = min(value, limit)
    if "qk_rope_head_dim" in fields:
        rope, plain = (changes.get(x, 0) for x in ("qk_rope_head_dim", "qk_nope_head_dim"))
        if fields.get("head_dim") == fields["qk_rope_head_dim"]:
            changes["head_dim"] = rope
        if "qk_head_dim" in fields:
            changes["qk_head_dim"] = rope + plain
    if "vision_feature_layer" in fields and isinstance(fields["vision_feature_layer"], int):
        changes["vision_feature_layer"] = -1
    if "use_cache" in fields:
        changes["use_cache"] = False
    for name, value in changes.items():
        with contextlib.suppress(AttributeError):
            setattr(config, name, value)
    for path, value in AFTERWARDS.get(config.model_type, {}).items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, config), name, copy.deepcopy(value))


def _token(old: int, tokens: dict[int, int]) -> int:
    """A special token's id in the small vocabulary. Tokens that differed still do."""
    return old if old < WORDS.start else tokens.setdefault(old, WORDS.stop + len(tokens) % 28)


def _fewer_layers(fields: dict[str, Any], cut: Cut) -> dict[str, Any]:
    """Keeps one layer of each kind, such as sliding and full attention, or dense and experts."""
    changes: dict[str, Any] = {}
    least = max(cut.layers, 2 if any("expert" in name for name in fields) else 1)
    for name, value in fields.items():
        is_list = isinstance(value, list | tuple)
        if is_list and _STAGE_DEPTHS.fullmatch(name) and all(type(n) is int for n in value):
            most = 2 if "window_size" in fields else cut.layers  # Every other window is shifted.
            changes[name] = [min(n, most if stage == 0 else 1) for stage, n in enumerate(value)]
        elif type(value) is int and value > least and _DEPTH.fullmatch(name):
            if "depths" in fields:
                continue
            lists = {k: v for k, v in fields.items() if _has_length(v, value) and k[0] != "_"}
            lists.pop("stage_names", None)
            kinds = [repr(each) for each in zip(*lists.values(), strict=True)]
            kept = sorted({kinds.index(kind) for kind in kinds})[:3]
            kept = sorted(
                [*kept, *(n for n in range(value) if n not in kept)][: max(least, len(kept))]
            )
            changes |= {k: [v[n] for n in kept] for k, v in lists.items()} | {name: len(kept)}
    count = changes.get("num_hidden_layers") or changes.get("depth")
    if count:
        for name in ("deepstack_visual_indexes", "global_attn_indexes", "fullatt_block_indexes"):
            if fields.get(name):
                changes[name] = [count - 1]
        if _has_length(fields.get("stage_names"), fields.get("num_hidden_layers", 0) + 1):
            changes["stage_names"] = fields["stage_names"][: count + 1]
            changes["_out_features"], changes["_out_indices"] = (
                [changes["stage_names"][-1]],
                [count],
            )
    return changes


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length


def _narrower(fields: dict[str, Any], head: int) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if name == "conv_dim" and isinstance(value, list | tuple):
            changes[name] = [16] * len(value)
        if type(value) is not int or value <= 0:
            continue
        if _HEADS.fullmatch(name):
            is_grouped = re.search("key_value|kv", name) and value < fields.get(
                "num_attention_heads", 0
            )
            changes[name] = min(value, 1 if is_grouped else 2)
        elif _HEAD_WIDTH.fullmatch(name):
            changes[name] = head
        elif _WIDTH.fullmatch(name):
            changes[name] = 2 * head
    return changes


def _smaller_images(fields: dict[str, Any], cut: Cut) -> dict[str, Any]:
    side, patch = fields.get("image_size"), fields.get("patch_size")
    changes: dict[str, Any] = {}
    if cut.cuts_images and type(side) is int:
        is_flat = type(patch) is int and not {"depths", "hidden_sizes"} & fields.keys()
        changes["image_size"] = min(side, 4 * patch if is_flat else 64)
    if cut.cuts_images and isinstance(side, list | tuple) and type(patch) is int:
        changes["image_size"] = [4 * patch] * 2
    if cut.cuts_images and "max_source_positions" in fields and "num_mel_bins" in fields:
        changes["max_source_positions"] = 64
    return changes
