"""The caches of keys and values that Hugging Face's decoders take, extend and return."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from packaging.version import Version

from labkit.base.records.stored import Row
from labkit.errors import UsageError

OLDEST = "4.56"
PAST_THE_WINDOW = (
    "An export cannot count the tokens that a sliding window has dropped. To decode past the "
    "window, start from DynamicCache() with no config, which keeps them all."
)
UNDERSTOOD = (
    "It takes a DynamicCache of plain or sliding layers, or an EncoderDecoderCache of two. "
    "Give one of those, or use_cache=False and no cache."
)
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "Held")  # The last is a decoder's own.
_DATA = (torch.Tensor, Mapping, list, tuple, int, float, str, type(None))


def is_cache(value: Any) -> bool:
    """Nothing loads transformers for a model that does not use it."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def is_object(value: Any) -> bool:
    """Whether it is one of transformers' caches, of any kind, or a layer of one."""
    return _is_cache_class(type(value))


def open_cache(value: Any) -> tuple[str, dict[Any, Any]]:
    """An encoder-decoder's two "caches", or the keys and values of a "cache" by layer.

    Any other, such as a Mamba hybrid's, is an "object" with the attributes that are data.
    """
    _require_version(sys.modules["transformers"].__version__)
    if (name := type(value).__name__) == "EncoderDecoderCache":
        return "caches", {0: value.self_attention_cache, 1: value.cross_attention_cache}
    if name == "DynamicCache" and all(map(_is_plain, value.layers)):
        filled = ((i, layer) for i, layer in enumerate(value.layers) if layer.keys is not None)
        return "cache", {index: (layer.keys, layer.values) for index, layer in filled}
    return "object", {key: x for key, x in vars(value).items() if isinstance(x, _DATA)}


def make_object(name: str, attributes: dict[str, Any], tensors: Sequence[Any]) -> Any:
    """Only a class of transformers' caches is made, if the caller has imported it. Else a dict."""
    module, _, own = name.partition(":")
    kind = vars(sys.modules[module]).get(own) if module in sys.modules else None
    if not (isinstance(kind, type) and _is_cache_class(kind)):
        return attributes
    made: Any = object.__new__(kind)
    for tensor in [x for x in tensors if x.is_floating_point()][:1]:
        vars(made).update(dtype=tensor.dtype, device=tensor.device)
    vars(made).update(attributes)
    return made


def _is_cache_class(kind: type) -> bool:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return any(name.startswith("transformers.") and "cache" in name.lower() for name in names)


def _is_plain(layer: Any) -> bool:
    return type(layer).__name__ in _LAYERS and not getattr(layer, "record_past", False)


def describe_layers(value: Any) -> Row:
    """Each layer's sliding window, and the tokens that those have "seen" if there are any."""
    windows = [getattr(layer, "sliding_window", None) for layer in value.layers]
    seen = [layer.cumulative_length for layer in value.layers if layer.is_sliding]
    return {"windows": windows, "seen": seen[0]} if seen else {"windows": windows}


def require_every_token(value: Any, where: str) -> None:
    """A token's position is taken from the length of the keys."""
    for layer in value.layers:
        if layer.is_sliding and layer.keys is not None:
            seen, held = layer.cumulative_length, layer.keys.shape[-2]
            if seen > held:
                raise UsageError(f"{where} holds {held} of its {seen} tokens. {PAST_THE_WINDOW}")


def make_cache(pairs: Mapping[int, Any], windows: Sequence[int | None], seen: int | None) -> Any:
    """`seen` counts the tokens, if known. Without transformers, the result is a list of pairs."""
    if (library := _library()) is None:
        return list(pairs.values())
    made = library.DynamicCache()
    for window in windows:
        sliding = library.DynamicSlidingWindowLayer
        made.layers.append(sliding(sliding_window=window) if window else library.DynamicLayer())
    for index, (keys, values) in pairs.items():  # update() would copy them.
        layer = made.layers[index]
        vars(layer).update(keys=keys, values=values, is_initialized=True)
        layer.dtype, layer.device = keys.dtype, keys.device
        if windows[index]:
            layer.cumulative_length = keys.shape[-2] if seen is None else seen
    return made


def join_caches(both: list[Any]) -> Any:
    return library.EncoderDecoderCache(*both) if (library := _library()) else both


def extend(given: Any, made: Any) -> None:
    """Make the caller's cache hold what `made` holds, as the original does."""
    if hasattr(given, "self_attention_cache"):
        extend(given.self_attention_cache, made.self_attention_cache)
        extend(given.cross_attention_cache, made.cross_attention_cache)
        given.is_updated = made.is_updated
    else:
        given.layers = made.layers


@cache
def _library() -> Any:
    try:
        import transformers.cache_utils
    except ImportError:
        return None
    _require_version(transformers.__version__)
    return transformers.cache_utils


@cache
def _require_version(version: str) -> None:
    if Version(version).release < Version(OLDEST).release:
        raise UsageError(
            f"a cache needs transformers {OLDEST} or later, and this is {version}. Upgrade it, "
            "or give use_cache=False and no cache."
        )
