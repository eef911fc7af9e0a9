"""Decodes with shapes that do not change from token to token, behind a `transformers` cache.

The caller's `DynamicCache` stays what it is, but its tensors become views of two buffers with room
to spare. The engine reads the whole buffers and a position, and returns the new keys and values.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poros_py.errors import PorosError
from poros_py.graph.torch_private import pytree
from poros_py.optimizing.calls import Call

_CACHES = "transformers.cache_utils"
_THE_CACHE = "<the cache>"


def layers_of(cache: Any) -> tuple[list[Any], list[Any]] | None:
    """The self-attention and cross-attention layers of a filled cache of the usual kind."""
    library = sys.modules.get(_CACHES)
    if library is None or not hasattr(library, "DynamicLayer"):
        return None
    halves = [cache]
    if type(cache) is library.EncoderDecoderCache:
        halves = [cache.self_attention_cache, cache.cross_attention_cache]
        if not all(cache.is_updated.values()):
            return None
    kinds = library.DynamicLayer, library.DynamicSlidingWindowLayer
    for half in halves:
        if type(half) is not library.DynamicCache or half.offloading or not half.layers:
            return None
        if not all(type(each) in kinds and each.keys is not None for each in half.layers):
            return None
    return halves[0].layers, halves[1].layers if halves[1:] else []


def cache_keyword(kwargs: dict[str, Any]) -> str | None:
    return next((name for name, value in kwargs.items() if layers_of(value)), None)


def keywords_for(kwargs: dict[str, Any]) -> tuple[list[str], str]:
    """The keywords that may hold the decoder's tokens, and that of its mask."""
    names = ("input_ids", "inputs_embeds", "attention_mask")
    prefix = "decoder_" if any(f"decoder_{name}" in kwargs for name in names) else ""
    return [prefix + name for name in names[:2]], prefix + names[2]


def cached_tokens(call: Call) -> int:
    """How many tokens the cache of a decoding step holds."""
    return int(call.kwargs[str(cache_keyword(call.kwargs))].get_seq_length())


def is_step(module: nn.Module, call: Call) -> bool:
    """Whether the call adds one token to a cache that has some."""
    if not hasattr(module, "config") or cache_keyword(call.kwargs) is None:
        return False
    names, mask_name = keywords_for(call.kwargs)
    given = (*map(call.kwargs.get, names), *call.args[:1])
    tokens = next((each for each in given if isinstance(each, Tensor)), None)
    mask = call.kwargs.get(mask_name)
    is_one = tokens is not None and tokens.shape[1:2] == (1,)
    return is_one and (mask is None or getattr(mask, "ndim", 0) == 2)


@functools.cache
def _fixed_layer_class() -> Any:
    library: Any = sys.modules[_CACHES]

    class FixedLayer(library.CacheLayerMixin):  # type: ignore[misc]
        """A static cache layer that writes nothing, and keeps the one token that it is given."""

        is_compileable = True

        def __init__(self, keys: Tensor, values: Tensor, position: Tensor, window: int) -> None:
            super().__init__()
            self.keys, self.values, self.cumulative_length = keys, values, position
            self.is_initialized, self.is_sliding = True, bool(window)
            self.max_cache_len = keys.shape[2]
            self.added: tuple[Tensor, Tensor] | None = None

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            if self.added is not None or keys.shape[2] != 1:
                raise PorosError("the model adds more than one token to a layer of its cache")
            slots = torch.arange(self.max_cache_len, device=keys.device)
            is_new = (slots == self.cumulative_length)[:, None]
            self.keys = keys.where(is_new, self.keys)
            self.values = values.where(is_new, self.values)
            self.added, self.cumulative_length = (keys, values), self.cumulative_length + 1
            return self.keys, self.values

        def lazy_initialization(self, *_: Any) -> None:
            """It is made whole."""

        def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
            return self.max_cache_len, 0

        def get_seq_length(self) -> Tensor:
            return self.cumulative_length

        def get_max_length(self) -> int:
            return self.max_cache_len

        get_max_cache_shape = get_max_length  # Its name in earlier releases.

    return FixedLayer


class DecodingStep(nn.Module):
    """What is compiled: one call of the module, as a function of the buffers."""

    def __init__(self, module: nn.Module, keyword: str, mask_name: str, windows: list[int]) -> None:
        super().__init__()
        self.module, self.keyword, self.mask_name = module, keyword, mask_name
        self.windows = windows

    def forward(
        self,
        args: tuple[Any, ...],
        keywords: Sequence[tuple[str, Any]],
        mask: Tensor | None,
        keys: Tensor,
        values: Tensor,
        position: Tensor,
        cross: Sequence[tuple[Tensor, Tensor]],
    ) -> tuple[Any, Tensor, Tensor]:
        library: Any = sys.modules[_CACHES]
        layers = [
            _fixed_layer_class()(keys[index], values[index], position, window)
            for index, window in enumerate(self.windows)
        ]
        cache = library.Cache(layers=layers)
        if cross:
            encoded = library.Cache(layers=[library.DynamicLayer() for _ in cross])
            for layer, pair in zip(encoded.layers, cross, strict=True):
                layer.lazy_initialization(*pair)
                layer.keys, layer.values = pair
            cache = library.EncoderDecoderCache(cache, encoded)
        kwargs = dict(keywords) | ({} if mask is None else {self.mask_name: mask})
        result = self.module.forward(*args, **kwargs, **{self.keyword: cache})
        if any(layer.added is None for layer in layers):
            raise PorosError("the model adds nothing to a layer of its cache")
        new_keys, new_values = zip(*(layer.added for layer in layers), strict=True)
        result = pytree.tree_map(lambda leaf: _THE_CACHE if leaf is cache else leaf, result)
        return result, torch.stack(new_keys), torch.stack(new_values)


class _Buffers:
    """The keys and the values of all layers, with room. Nothing that a view shows is rewritten."""

    def __init__(self, layers: list[Any], capacity: int) -> None:
        self.length, self.capacity = layers[0].keys.shape[2], capacity
        self.views: list[Tensor] = []
        self.keys = self._padded([each.keys for each in layers])
        self.values = self._padded([each.values for each in layers])

    def _padded(self, tensors: list[Tensor]) -> Tensor:
        first = tensors[0]
        if len({(each.shape, each.dtype, each.device) for each in tensors}) > 1:
            raise PorosError("the layers of the cache differ in shape, dtype or device")
        shape = (len(tensors), *first.shape[:2], self.capacity, first.shape[3])
        with torch.inference_mode(False):  # The cache may be used outside it later.
            buffer = first.new_zeros(shape)
        buffer.narrow(3, 0, self.length).copy_(torch.stack(tensors))
        return buffer

    def are_behind(self, layers: list[Any]) -> bool:
        """False once the cache has been reordered, cropped or added to by anything else."""
        held = [each.keys for each in layers] + [each.values for each in layers]
        return len(held) == len(self.views) and all(map(operator.is_, held, self.views))

    def append(self, layers: list[Any], keys: Tensor, values: Tensor) -> None:
        self.keys.narrow(3, self.length, 1).copy_(keys)
        self.values.narrow(3, self.length, 1).copy_(values)
        self.length += 1
        shown = [each.narrow(3, 0, self.length).unbind() for each in (self.keys, self.values)]
        self.views = [*shown[0], *shown[1]]
        for layer, *views in zip(layers, *shown, strict=True):
            layer.keys, layer.values = views
            if layer.is_sliding:
                layer.cumulative_length = self.length


_BUFFERS: "weakref.WeakKeyDictionary[Any, _Buffers]" = weakref.WeakKeyDictionary()
"""By cache."""


class Decoder:
    """Turns a model's decoding call into one of a compiled `DecodingStep`. It is plain data.

    A cache gets the `smallest` capacity, doubled as often as it needs, up to the `largest`.
    """

    def __init__(
        self, keyword: str, mask_name: str, windows: list[int], smallest: int, largest: int
    ) -> None:
        self.keyword, self.mask_name, self.windows = keyword, mask_name, windows
        self.smallest, self.largest = smallest, largest

    def __call__(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises a `PorosError`, with the cache as it was, for a call that it cannot serve."""
        others = dict(kwargs)
        cache, mask = others.pop(self.keyword, None), others.pop(self.mask_name, None)
        if (parts := layers_of(cache)) is None:
            raise PorosError("it has no filled DynamicCache")
        layers, cross = parts
        held = _BUFFERS.get(cache)
        if held is None or held.length == held.capacity or not held.are_behind(layers):
            del held  # Freed first, so that the new buffers are likely to get the same address.
            _BUFFERS.pop(cache, None)
            held = _BUFFERS[cache] = self.buffers_for(layers)
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape[1:] != (held.length + 1,):
                raise PorosError("its mask is not one token longer than its cache")
            mask = nn.functional.pad(mask, (0, held.capacity - held.length - 1))
        position = torch.full((), held.length, device=held.keys.device)
        pairs = [(each.keys, each.values) for each in cross]
        keywords = list(others.items())  # A dict would be traced again in other orders.
        result, keys, values = step(args, keywords, mask, held.keys, held.values, position, pairs)
        held.append(layers, keys, values)
        return pytree.tree_map_only(str, lambda x: cache if x == _THE_CACHE else x, result)

    def buffers_for(self, layers: list[Any]) -> _Buffers:
        if windows_of(layers) != self.windows or layers[0].keys.ndim != 4:
            raise PorosError("its cache has other layers than were compiled, or is empty")
        length = layers[0].keys.shape[2]
        if length >= self.largest or any(each.get_seq_length() != length for each in layers):
            raise PorosError(f"its cache has outgrown the range of {self.largest} tokens")
        return _Buffers(layers, self.capacity_for(length))

    def capacity_for(self, length: int) -> int:
        """The capacity that has room for one more token than this."""
        return min(self.smallest << (length // self.smallest).bit_length(), self.largest)


def windows_of(layers: list[Any]) -> list[int]:
    return [each.sliding_window if each.is_sliding else 0 for each in layers]
