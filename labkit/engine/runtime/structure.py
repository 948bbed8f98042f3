"""How a model's arguments and results hold their tensors, and calling a bundle with them.

A description is plain data, so that a bundle can store it without a pickle. Each part of one is
{"tensor": name}, {"value": anything else} or {"kind", "keys", "items"}.
"""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from labkit.base.records.stored import Row
from labkit.engine.runtime import caches
from labkit.engine.runtime.caches import extend, is_cache
from labkit.engine.runtime.frozen import freeze, is_same
from labkit.errors import UsageError, listed

ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN = (bool, int, float, str, type(None))
_NONE = {"value": None}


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
    described: Row = {"kind": kind, "keys": list(parts), "items": items}
    if kind == "cache":
        return described | caches.describe_layers(value)
    if kind != "object" and all("value" in item for item in items):
        return {"value": value}
    if kind in ("record", "namedtuple", "object"):
        described["class"] = f"{type(value).__module__}:{type(value).__qualname__}"
    if kind in ("record", "namedtuple", "other"):
        described["like"] = pytree.tree_structure(value) if kind == "other" else type(value)
    return described


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, ARRAYS):
        return [value]
    return [tensor for part in _open(value)[1].values() for tensor in tensors_in(part)]


def parts_of(described: Row) -> Iterator[Row]:
    """A description, and all those inside it."""
    yield described
    for item in described.get("items", ()):
        yield from parts_of(item)


def paths_in(described: Row, stem: str) -> list[str]:
    """A name for each tensor: its path through dicts and records, and in a list its number."""
    parts = list(parts_of(described))
    if all(isinstance(key, int) for part in parts for key in part.get("keys", ())):
        count = sum("tensor" in part for part in parts)
        return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
    pairs = zip(described["keys"], described["items"], strict=True)
    return [
        path
        for key, item in pairs
        for path in paths_in(item, f"{stem}.{key}" if stem else f"{key}")
    ]


def as_stored(described: Row, store: Callable[[Any], Row] = freeze) -> Row:
    """Without the user's objects. `store` describes each value that holds no tensor."""
    if "value" in described:
        return store(described["value"])
    if "tensor" in described:
        return described
    own = {key: each for key, each in described.items() if key != "like"}
    keys = [key if isinstance(key, _PLAIN) else str(key) for key in own["keys"]]
    return own | {"keys": keys, "items": [as_stored(item, store) for item in own["items"]]}


def constant(value: Any) -> Row:
    """A part of a result that holds no tensor. One that cannot be stored is a TypeError."""
    if isinstance(value, float | np.floating) and not np.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, np.generic):
        return constant(value.item())
    if type(value) in _PLAIN:
        return {"value": value}
    if not isinstance(value, Mapping | list | tuple):
        raise TypeError(type(value).__name__)
    parts = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    kind = "dict" if isinstance(value, Mapping) else "list" if isinstance(value, list) else "tuple"
    items = [{"value": part} for part in parts.values()]
    return as_stored({"kind": kind, "keys": list(parts), "items": items}, constant)


def assemble(described: Row, tensors: Mapping[str, Any]) -> Any:
    """The structure, holding these tensors."""
    if "tensor" in described:
        return tensors[described["tensor"]]
    if "value" in described:
        return described["value"]
    if "float" in described:
        return float(described["float"])
    kind, keys, like = described["kind"], described["keys"], described.get("like")
    items = [assemble(item, tensors) for item in described["items"]]
    if kind in ("record", "namedtuple"):
        make = like or _record_class(kind, described["class"], tuple(keys))
        structseq = hasattr(make, "n_fields")  # As torch.topk returns.
        return make(items) if structseq else make(**dict(zip(keys, items, strict=True)))
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if kind == "object":
        attributes = dict(zip(keys, items, strict=True))
        return caches.make_object(described["class"], attributes, tensors_in(items))
    if kind == "caches":
        return caches.join_caches(items)
    if kind == "cache":
        axes, windows = described.get("tokens"), described.get("windows") or [None] * len(keys)
        seen = sum(tensors[name].shape[axis] for name, axis in axes) if axes else None
        return caches.make_cache(dict(zip(keys, items, strict=True)), windows, seen)
    return pytree.tree_unflatten(items, like) if like else items if kind == "list" else tuple(items)


def gather(described: Row, value: Any, where: str, into: dict[str, Any]) -> None:
    """Put the tensors of `value` into a dict by name. Those of an empty cache are left out."""
    if "tensor" in described:
        if not isinstance(value, ARRAYS):
            raise UsageError(f"{where} is a {type(value).__name__}; expected a tensor")
        into[described["tensor"]] = value
    elif "value" in described:
        if not is_same(described, value):
            frozen = "another value" if "hash" in described else repr(described["value"])
            raise UsageError(
                f"{where} was frozen at {frozen} when the model was exported. "
                "Give the example's value, or check the model again with this one."
            )
    else:
        kind, parts = _open(value)
        if kind == "object":
            inside = [each["class"] for each in parts_of(describe(value, str)) if "class" in each]
            kinds = listed(dict.fromkeys(name.partition(":")[2] for name in inside))
            raise UsageError(f"labkit cannot take {where}, with {kinds}. {caches.UNDERSTOOD}")
        if kind == "cache":
            caches.require_every_token(value, where)
        if described["kind"] == "cache" and not parts and (kind != "other" or value is None):
            return
        if parts.keys() != set(described["keys"]):
            raise UsageError(f"{where} has the items {list(parts)}; expected {described['keys']}")
        for key, item in zip(described["keys"], described["items"], strict=True):
            gather(item, parts[key], f"{where}[{key!r}]", into)


def _open(value: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(value, Mapping):
        return "record" if dataclasses.is_dataclass(value) else "dict", dict(value)
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return "namedtuple", dict(zip(fields, value, strict=False))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return "record", {name: getattr(value, name) for name in names}
    if caches.is_object(value):
        return caches.open_cache(value)
    leaves = pytree.tree_leaves(value)  # A class that its library has registered with torch.
    return "other", {} if leaves and leaves[0] is value else dict(enumerate(leaves))


@cache
def _record_class(kind: str, name: str, keys: tuple[str, ...]) -> Any:
    """The original's class if the caller has imported it. A bundle never imports what it names."""
    module, _, own = name.partition(":")
    found = vars(sys.modules[module]).get(own) if module in sys.modules else None
    fields = getattr(found, "__dataclass_fields__", None) or getattr(found, "_fields", ())
    if isinstance(found, type) and set(keys) <= set(fields):
        return found
    return Outputs if kind == "record" else namedtuple("Outputs", keys)


def bind(call: Row, given: Sequence[Any], named: Mapping[str, Any]) -> tuple[Row, Row]:
    """The arguments by name, and their tensors by the graph's. `call` is the manifest's."""
    arguments = dict(zip(call["positions"], given, strict=False), **named)
    if len(arguments) != len(given) + len(named):
        raise UsageError(f"too many arguments: the model takes {call['positions']} by position")
    for name in call.get("required", ()):
        if name not in arguments:
            raise UsageError(
                f"{name} is missing. It was frozen at the example's value, which is not its "
                "default. Give that value, or check the model again without it."
            )
    tensors: Row = {}
    for name, value in arguments.items():
        if (described := call["arguments"].get(name)) is not None:
            gather(described, value, name, tensors)
        elif value is call.get("in_effect", {}).get(name, _NONE):
            continue
        elif not is_same(call.get("defaults", {}).get(name, _NONE), value):
            raise UsageError(
                f"{name} was not among the example's arguments, {list(call['arguments'])}. "
                "Leave it out, or check the model again with it."
            )
    for name in call.get("unmasked", ()):
        if name in tensors and not (tensors[name] == 1).all():
            raise UsageError(
                f"{name} hides something, and this bundle is right only if it does not. Check the "
                "model again with an example that is padded."
            )
    return arguments, tensors


def deliver(call: Row, arguments: Row, inputs: Row, outputs: Row) -> Any:
    """The original's result. A cache among the arguments is extended, as the original does."""
    tensors, given = inputs | outputs, arguments.get(call.get("updates", ""))
    if is_cache(given):
        extend(given, assemble(call["update"], tensors))
    if call.get("writes"):
        _write_back(call, arguments, inputs, outputs)
    return assemble(call["returns"], tensors)


def _write_back(call: Row, arguments: Row, inputs: Row, outputs: Row) -> None:
    """Into the caller's tensor; or into its dict or list, where forward put a new tensor there."""
    new = {name: outputs[output].detach() for name, output in call["writes"].items()}
    for name in [name for name in new if name not in call["replaces"]]:
        torch.as_tensor(inputs[name]).detach().copy_(new.pop(name))
    for name, value in arguments.items() if new else ():
        described = call["arguments"].get(name, {})
        for key, item in zip(described.get("keys", ()), described.get("items", ()), strict=True):
            if any(part.get("tensor") in new for part in parts_of(item)):
                put = setitem if hasattr(value, "__setitem__") else setattr
                put(value, key, assemble(item, inputs | new))


def is_direct(call: Row) -> bool:
    """Whether the tensors alone make a call, and the outputs alone its result."""
    return not any(map(call.get, ("required", "counts_tokens", "writes", "unmasked")))
