"""How a model's arguments and results hold their tensors: in dicts, tuples, records and caches.

A description is plain data, so that a bundle can store it without a pickle. Each part of one is
{"tensor": name}, {"value": anything else} or {"kind", "keys", "items"}.
"""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from labkit.errors import UsageError
from labkit.records.stored import Row

ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN = (bool, int, float, str, type(None))


class Outputs(dict):
    """Results by name, which can also be read as attributes or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no output {name!r}, only {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)


def describe(value: Any, name: Callable[[Any], str]) -> Row:
    """`name` is called for each tensor in order. The result still refers to the user's objects."""
    if isinstance(value, ARRAYS):
        return {"tensor": name(value)}
    kind, parts = _open(value)
    items = [describe(part, name) for part in parts.values()]
    if all("value" in item for item in items) and kind != "cache":
        return {"value": value}
    described: Row = {"kind": kind, "keys": list(parts), "items": items}
    if kind in ("record", "namedtuple"):
        described["class"] = f"{type(value).__module__}:{type(value).__qualname__}"
    if kind in ("record", "namedtuple", "other"):
        described["like"] = pytree.tree_structure(value) if kind == "other" else type(value)
    return described


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    describe(value, lambda tensor: found.append(tensor) or "")  # type: ignore[func-returns-value]
    return found


def as_stored(described: Row) -> Row:
    """Without the user's objects. One that JSON cannot hold is {"value": None, "unknown": True}."""
    if "value" in described:
        plain = _plain(described["value"])
        return {"value": None, "unknown": True} if plain is ... else {"value": plain}
    if "tensor" in described:
        return described
    own = {key: each for key, each in described.items() if key != "like"}
    keys = [key if isinstance(key, _PLAIN) else str(key) for key in own["keys"]]
    return own | {"keys": keys, "items": list(map(as_stored, own["items"]))}


def assemble(described: Row, tensors: Mapping[str, Any]) -> Any:
    """The structure, holding these tensors."""
    if "tensor" in described:
        return tensors[described["tensor"]]
    if "value" in described:
        return described["value"]
    kind, keys, like = described["kind"], described["keys"], described.get("like")
    items = [assemble(item, tensors) for item in described["items"]]
    if kind in ("record", "namedtuple"):
        make = like or _record_class(kind, described["class"], tuple(keys))
        structseq = hasattr(make, "n_fields")  # As torch.topk returns.
        return make(items) if structseq else make(**dict(zip(keys, items, strict=True)))
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if kind in ("cache", "caches"):
        return _cache(kind, items)
    return pytree.tree_unflatten(items, like) if like else items if kind == "list" else tuple(items)


def gather(described: Row, value: Any, where: str, into: dict[str, Any]) -> None:
    """Put the tensors of `value` into a dict by name. Those of an empty cache are left out."""
    if "tensor" in described:
        if not isinstance(value, ARRAYS):
            raise UsageError(f"{where} is a {type(value).__name__}; expected a tensor")
        into[described["tensor"]] = value
    elif "value" in described:
        if not described.get("unknown") and _plain(value) != described["value"]:
            raise UsageError(
                f"{where} was frozen at {described['value']!r} when the model was exported. "
                "Check the model again with the other value."
            )
    elif (parts := _open(value)[1]) or described["kind"] != "cache":
        if parts.keys() != set(described["keys"]):
            raise UsageError(f"{where} has the items {list(parts)}; expected {described['keys']}")
        for key, item in zip(described["keys"], described["items"], strict=True):
            gather(item, parts[key], f"{where}[{key!r}]", into)


def is_cache(value: Any) -> bool:
    """By name, so that nothing loads transformers for a model that does not use it."""
    return type(value).__name__ == "DynamicCache"


def _open(value: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(value, Mapping):
        return "record" if dataclasses.is_dataclass(value) else "dict", dict(value)
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return "namedtuple", dict(zip(fields, value, strict=False))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "record", {
            f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init
        }
    if is_cache(value):
        pairs = ((layer.keys, layer.values) for layer in value.layers if layer.keys is not None)
        return "cache", dict(enumerate(pairs))
    if type(value).__name__ == "EncoderDecoderCache":
        return "caches", {0: value.self_attention_cache, 1: value.cross_attention_cache}
    leaves = pytree.tree_leaves(value)  # A class that its library has registered with torch.
    return "other", {} if leaves and leaves[0] is value else dict(enumerate(leaves))


def _plain(value: Any) -> Any:
    """As JSON holds it, or Ellipsis if it cannot."""
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return ... if ... in items else items
    finite = not isinstance(value, float) or np.isfinite(value)
    return value if isinstance(value, _PLAIN) and finite else ...


@cache
def _record_class(kind: str, name: str, keys: tuple[str, ...]) -> Any:
    """The original's class if the caller has imported it. A bundle never imports what it names."""
    module, _, own = name.partition(":")
    found = vars(sys.modules[module]).get(own) if module in sys.modules else None
    fields = getattr(found, "__dataclass_fields__", None) or getattr(found, "_fields", ())
    if isinstance(found, type) and set(keys) <= set(fields):
        return found
    return Outputs if kind == "record" else namedtuple("Outputs", keys)


def _cache(kind: str, items: list[Any]) -> Any:
    """A Hugging Face cache; or, where transformers is not installed, its (keys, values) pairs."""
    try:
        from transformers import cache_utils
    except ImportError:
        return items
    if kind == "caches":
        return cache_utils.EncoderDecoderCache(*items)
    made = cache_utils.DynamicCache()
    for keys, values in items:  # update() would copy them.
        made.layers.append(layer := cache_utils.DynamicLayer())
        vars(layer).update(keys=keys, values=values, is_initialized=True)
        layer.dtype, layer.device = keys.dtype, keys.device
    return made
