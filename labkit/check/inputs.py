"""The user's inputs: read from a file, and held to what the model declares."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.check.limits import MOST_INPUT_BYTES, require_size
from labkit.check.workdir import Feeds
from labkit.errors import UsageError
from labkit.files import StrPath, user_path
from labkit.graph.analysis import declared_shape
from labkit.graph.noise import NOISE
from labkit.numerics import to_numpy
from labkit.shapes import Shape, fits, spell_shape

_HOW = "Save arrays by name: np.savez('inputs.npz', x=x)"


def read_inputs(inputs: StrPath | Mapping[str, Any]) -> Feeds:
    if isinstance(inputs, Mapping):
        return {name: to_numpy(value) for name, value in inputs.items()}
    if not isinstance(inputs, str | os.PathLike):
        raise UsageError(f"give the inputs as a dict by name or an .npz file, not {type(inputs)}")
    if not (path := user_path(inputs)).is_file():
        raise UsageError(f"{path.absolute()} is not a file")
    with path.open("rb") as file:
        head = file.read(24)
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the inputs. Run: git lfs pull")
    if head.startswith(b"\x80"):
        raise UsageError(f"{path} is a pickle, which labkit does not open. {_HOW}")
    try:
        if head.startswith(b"\x93NUMPY"):
            require_size(path.stat().st_size, MOST_INPUT_BYTES, f"the array in {path}")
            return {"arr_0": np.load(path, allow_pickle=False)}
        return _read_archive(path)
    except UsageError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise UsageError(
                f"{path} holds pickled objects, which labkit does not open. {_HOW}"
            ) from error
        raise UsageError(f"{path} is not an .npz file, or it is cut short. {_HOW}") from error


def _read_archive(path: Path) -> Feeds:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not all(member.filename.endswith(".npy") for member in members):
        raise UsageError(
            f"{path} holds other files than arrays, as one from torch.save does. {_HOW}"
        )
    require_size(sum(m.file_size for m in members), MOST_INPUT_BYTES, f"the arrays in {path}")
    with np.load(path, allow_pickle=False) as arrays:
        return {name: np.asarray(array) for name, array in arrays.items()}


def conform(given: Feeds, inputs: Sequence[ir.Value], notes: list[str]) -> Feeds:
    """The arrays in the model's order and types. What had to be changed is added to `notes`."""
    names = [value.name or "" for value in inputs]
    if list(given) == ["arr_0"] and len(names) == 1 and names != ["arr_0"]:
        notes.append(f"The one array had no name, and was taken for {names[0]!r}.")
        given = {names[0]: given["arr_0"]}
    # The inputs that a check saves include the noise that it drew.
    given = {n: array for n, array in given.items() if n in names or not n.startswith(NOISE)}
    if given.keys() != set(names):
        raise UsageError(f"the inputs are named {list(given)}, but the model takes {names}")
    require_shapes({name: array.shape for name, array in given.items()}, inputs, "the inputs give")
    return {value.name or "": _typed(given[value.name or ""], value, notes) for value in inputs}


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
