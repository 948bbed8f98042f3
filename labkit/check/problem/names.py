"""What a torch model's tensors and their axes are called, in its graph and in --shapes."""

from collections.abc import Collection, Iterable, Mapping

import torch

from labkit.base.records.stored import Row
from labkit.check.problem.sizes import Axes
from labkit.engine.runtime.structure import parts_of, paths_in

_SIDES = ("depth", "height", "width")
_MOST_COLOURS = 4


def input_names(arguments: Mapping[str, Row]) -> list[str]:
    """A dict that holds every tensor gives them its keys, as if they were the arguments."""
    holding = {name: each for name, each in arguments.items() if paths_in(each, name)}
    lone = len(holding) == 1
    paths = (paths_in(each, "" if lone and _has_names(each) else n) for n, each in holding.items())
    return _unique((path for several in paths for path in several), (), "input_")


def output_names(returns: Row, inputs: Collection[str]) -> list[str]:
    if _has_names(returns):
        return _unique(paths_in(returns, ""), inputs, "output_")
    stem = "output" if "y" in inputs else "y"
    paths = [path.replace(f"{stem}_", stem, 1) for path in paths_in(returns, stem)]
    return _unique(paths, inputs, "output_")


def tensor_names(*described: Row) -> list[str]:
    return [part["tensor"] for each in described for part in parts_of(each) if "tensor" in part]


def _has_names(described: Row) -> bool:
    return any(isinstance(key, str) for key in described.get("keys", ()))


def _unique(names: Iterable[str], taken: Collection[str], prefix: str) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in taken or name in found:
            name = prefix + name
        found.append(name)
    return found


def find_axes(
    model: torch.nn.Module, example: Mapping[str, torch.Tensor], cached: Collection[str]
) -> Axes:
    """By the usual layouts. A name has one size: that of the first input with it, tokens first."""
    sizes: dict[str, int] = {}
    axes = {}
    for name in sorted(example, key=lambda n: ("mask" in n, example[n].is_floating_point())):
        shape = tuple(example[name].shape)
        if name in cached:
            layout = ["batch", "", "past", ""]
        elif "mask" in name and "tokens" in sizes and shape:
            whole = "past+tokens" if "past" in sizes else "tokens"
            layout = ["batch", *["tokens"] * (len(shape) - 2), whole][: len(shape)]
            sizes[whole] = sizes["tokens"] + sizes.get("past", 0)
        elif "position" in name and len(shape) == 1:
            layout = ["tokens"]
        else:
            layout = _layout(model, shape, sizes)
        axes[name] = [
            axis if axis and sizes.setdefault(axis, size) == size else size
            for axis, size in zip(layout, shape, strict=True)
        ]
    return axes


def _layout(model: torch.nn.Module, shape: tuple[int, ...], sizes: Mapping[str, int]) -> list[str]:
    if len(shape) in (4, 5):
        sides = _SIDES[5 - len(shape) :]
        channels_last = shape[-1] <= _MOST_COLOURS < shape[1]
        return ["batch", *sides, ""] if channels_last else ["batch", "", *sides]
    if len(shape) != 3:
        return ["batch", "tokens", *[""] * len(shape)][: len(shape)]
    if shape[0] != shape[1] == sizes.get("batch"):  # As the hidden state of an LSTM.
        return ["", "batch", ""]
    for layer in model.modules():  # The first that fits tells which axis holds the features.
        if shape[1] == getattr(layer, "in_channels", None):
            return ["batch", "", "tokens"]
        if shape[2] == getattr(layer, "in_features", getattr(layer, "input_size", None)):
            time_first = not getattr(layer, "batch_first", True)
            return ["tokens", "batch", ""] if time_first else ["batch", "tokens", ""]
    return ["batch", "tokens", ""]
