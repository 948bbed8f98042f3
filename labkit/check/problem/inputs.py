"""One sample of the user's, held to what the model declares."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.comparing import to_numpy
from labkit.base.records.bundle import STATE
from labkit.base.shapes import Shape, fits, spell_shape
from labkit.check.problem.workdir import Feeds
from labkit.errors import UsageError, listed
from labkit.graph.analysis import declared_shape
from labkit.graph.noise import NOISE

# Arrays that are often shaped like an input, and are not one.
_BESIDE_AN_INPUT = re.compile(
    r"label|target|mask$|_ids$|output|expected|reference|^(y|gt|out)(_|$)"
)


class LooseArrays(dict[str, Any]):
    """All that a file or a dict holds. Unlike a DataLoader's item, it may be several samples."""


def by_name(given: Any) -> Mapping[str, Any]:
    """Arrays that have no names get those that np.savez would give them."""
    if isinstance(given, Mapping):
        return given
    items = given if isinstance(given, tuple | list) else [given]
    return {f"arr_{index}": item for index, item in enumerate(items)}


def conform(sample: Any, inputs: Sequence[ir.Value], notes: list[str]) -> Feeds:
    """The arrays in the model's order and types. What had to be changed is added to `notes`."""
    names, given = [value.name or "" for value in inputs], by_name(sample)
    # The inputs that a check saves include the noise that it drew, and the state.
    given = {n: x for n, x in given.items() if n in names or not str(n).startswith((NOISE, STATE))}
    if not given.keys() >= set(names):
        given = _renamed(given, names, notes)
    if extra := [name for name in given if name not in names]:
        notes.append(f"The model does not take {listed(extra)}, which the check ignored.")
    try:
        arrays = [to_numpy(given[name]) for name in names]
    except (ValueError, TypeError) as error:
        raise UsageError(f"an input is not an array: {error}") from error
    if isinstance(sample, LooseArrays):
        _require_one_sample({name: given[name] for name in extra}, arrays, inputs)
    return {v.name or "": _typed(a, v, notes) for v, a in zip(inputs, arrays, strict=True)}


def _require_one_sample(
    extra: Mapping[str, Any], arrays: list[np.ndarray], inputs: Sequence[ir.Value]
) -> None:
    """Refuse arrays too many that would make another sample, rather than take them for labels."""
    spare = {
        name: to_numpy(array)
        for name, array in extra.items()
        if hasattr(array, "shape") and not _BESIDE_AN_INPUT.search(str(name).lower())
    }
    another = []
    for own, value in zip(arrays, inputs, strict=True):
        any_batch = (-1, *(declared_shape(value) or own.shape)[1:])[: own.ndim]
        alike = [n for n, a in spare.items() if a.dtype.kind == own.dtype.kind]
        alike = [n for n in alike if n not in another and fits(spare[n].shape, any_batch)]
        another += alike[:1]
    if another and len(another) == len(inputs):
        raise UsageError(
            f"the model does not take {listed(extra)}, though {listed(another)} could be another "
            "sample. Give samples as a folder with a file for each, or as a list. Leave out an "
            "array that is no sample, or name it 'labels'."
        )


def _renamed(given: Mapping[str, Any], names: list[str], notes: list[str]) -> dict[str, Any]:
    keys = list(given)
    if all(re.fullmatch(r"arr_\d+", str(key)) for key in keys) and len(keys) >= len(names):
        keys.sort(key=lambda key: int(key[4:]))
        if len(keys) == 1:
            notes.append(f"The one array had no name, and was taken for {listed(names)}.")
        else:
            notes.append(f"Unnamed arrays were taken in order for {listed(names)}.")
    elif len(keys) == len(names) == 1:
        notes.append(f"The one array is named {keys[0]!r}, and was taken for {names[0]!r}.")
    else:
        raise UsageError(
            f"the inputs are named {keys}, but the model takes {names}. Give one array for each, "
            "under its name or with no names in that order."
        )
    return dict(zip([*names, *keys[len(names) :]], map(given.get, keys), strict=True))


def require_shapes(shapes: Mapping[str, Shape], inputs: Sequence[ir.Value], giver: str) -> None:
    for value in inputs:
        shape = shapes.get(value.name or "")
        if shape is not None and not fits(shape, declared_shape(value)):
            raise UsageError(
                f"{giver} {value.name!r} the shape {spell_shape(shape)}, but the model takes "
                f"{spell_declared(value)}"
            )


def spell_declared(value: ir.Value) -> str:
    if value.shape is None:
        return "of unknown rank"
    sizes = ("?" if size in ("None", "-1") else size for size in map(str, value.shape))
    return f"[{', '.join(sizes)}]"


def resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The array cropped or repeated along each axis."""
    own = tuple(map(slice, array.shape))
    for axis, size in enumerate(shape):
        if size and not array.shape[axis]:  # There is nothing to repeat, as in an empty cache.
            array = np.zeros(shape, array.dtype)
        elif size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    # Exact copies would tie in every sort. Whole numbers may be a mask or codes, and so stay.
    if array.dtype.kind == "f" and array[own].size < array.size and (array != array.round()).any():
        factor = 1 - np.random.default_rng(0).random(array.shape, np.float32) / 100
        factor[own] = 1
        array = (array * factor).astype(array.dtype)
    return array


def _typed(array: np.ndarray, value: ir.Value, notes: list[str]) -> np.ndarray:
    assert value.dtype is not None
    # NumPy's files and torch.from_numpy have no bf16, so fp32 holds its values.
    bf16 = value.dtype == ir.DataType.BFLOAT16
    name, dtype = value.name, value.dtype.numpy()
    if array.dtype.kind not in "biuf" and array.dtype != dtype:
        raise UsageError(f"the input {name!r} holds {array.dtype}, and the model takes {dtype}")
    with np.errstate(all="ignore"):
        typed = array.astype(dtype, order="C").astype(np.float32 if bf16 else dtype, copy=False)
    if value.dtype.is_floating_point():
        survived = np.array_equal(np.isfinite(typed), np.isfinite(array))
    else:
        survived = np.array_equal(typed, array)
    if not survived:
        raise UsageError(f"the input {name!r} has {array.dtype} values that {dtype} cannot hold")
    if typed.dtype.kind == "f" and np.isnan(typed).any():
        raise UsageError(f"the input {name!r} has NaN in it, so no output could be compared")
    if array.dtype.name != dtype.name:
        notes.append(f"The input {name!r} was converted from {array.dtype.name} to {dtype}.")
    return typed
