"""Reading samples one at a time, each with a name by which the user can find it."""

import base64
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors import safe_open

from labkit.check.limits import MOST_INPUT_BYTES, require_size
from labkit.errors import UsageError, listed, summary
from labkit.files import user_path

PICTURES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
Named = tuple[str, Any]
"""A sample's name, and an array, a sequence of them or a dict; for a picture, its path."""
_HOW = "Save arrays by name: np.savez('inputs.npz', x=x)"


def read_samples(inputs: Any, takes: Collection[str], notes: list[str]) -> Iterator[Named]:
    """`takes` are the names of the model's inputs."""
    if not isinstance(inputs, str | os.PathLike):
        return _samples_in(inputs, "", len(takes))
    if (path := user_path(inputs)).is_dir():
        return _read_folder(path, takes, notes)
    if not path.is_file():
        raise UsageError(f"{path.absolute()} is not a file or a folder")
    return _samples_in(_read_file(path), path.name, len(takes))


def _samples_in(given: Any, name: str, inputs: int) -> Iterator[Named]:
    in_order = isinstance(given, tuple | list) and all(hasattr(each, "shape") for each in given)
    in_order = in_order and (isinstance(given, tuple) or len(given) == inputs)
    if in_order or isinstance(given, Mapping | Path) or hasattr(given, "shape"):
        yield name or "the inputs", given
    elif isinstance(given, Iterable) or hasattr(given, "__getitem__"):
        for index, sample in enumerate(given):
            yield f"sample {index}{f' of {name}' * bool(name)}", sample
    else:
        raise UsageError(
            f"{name or 'the inputs'} should hold arrays, and not a {type(given).__name__}"
        )


def _read_folder(folder: Path, takes: Collection[str], notes: list[str]) -> Iterator[Named]:
    def name(path: Path) -> str:
        return path.relative_to(folder).as_posix() if path != folder else folder.resolve().name

    def in_order(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", str(path))]

    hidden = re.compile(r"(^|/)(\.|__MACOSX)")
    files = [f for f in folder.rglob("*") if f.is_file() and not hidden.search(name(f))]
    files.sort(key=in_order)
    kinds = (
        [f for f in files if re.fullmatch(r"input_\d+\.pb", f.name)],
        [f for f in files if f.suffix.lower() in _READERS.keys() - {".json", ".pb"}],
        [f for f in files if f.suffix.lower() in PICTURES],
        [f for f in files if f.suffix.lower() == ".json" and _is_polygraphys(f)],
    )
    used = kinds[0] or (kinds[2] if len(kinds[2]) > len(kinds[1]) else kinds[1] + kinds[3])
    if not used:
        raise UsageError(f"{folder} has no file of these kinds: {' '.join((*_READERS, *PICTURES))}")
    if others := sorted({name(f) for f in set(files) - set(used) if f.suffix != ".pb"}):
        notes.append(f"These files are not samples, and were passed over: {listed(others)}.")
    by_input = len(takes) > 1 and {f.stem for f in used} >= set(takes)
    if not (kinds[0] or by_input):
        for file in used:
            yield from _samples_in(_read_file(file), name(file), len(takes))
        return
    samples: dict[Path, list[Path]] = {}  # A folder is one sample, with a file for each input.
    for file in used:
        samples.setdefault(file.parent, []).append(file)
    for place, own in samples.items():
        read = {file.stem: _read_file(file) for file in own}
        named = {key: array for one in read.values() if kinds[0] for key, array in one.items()}
        in_turn = [array for one in read.values() if kinds[0] for array in one.values()]
        yield name(place), read if not kinds[0] else named if named.keys() >= {*takes} else in_turn


def _is_polygraphys(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(re.search(rb'polygraphy_class|"(array|tensor)": "', stream.read(4096)))


def _read_file(path: Path) -> Any:
    if (suffix := path.suffix.lower()) in PICTURES:
        return path
    require_size(path.stat().st_size, MOST_INPUT_BYTES, f"the arrays in {path}")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UsageError(f"{path} is a Git LFS pointer, not the inputs. Run: git lfs pull")
    try:
        return _READERS.get(suffix, _read_numpy)(path)
    except UsageError:
        raise
    except Exception as error:  # Each library has errors of its own.
        if re.search("pickle|weights.only", f"{type(error).__name__} {error}", re.IGNORECASE):
            raise UsageError(
                f"{path} is a pickle, or holds pickled objects. labkit opens only arrays. {_HOW}"
            ) from error
        kind = suffix if suffix in _READERS else ".npz"
        raise UsageError(
            f"{path} is not a {kind} file, or it is cut short ({summary(error)}). {_HOW}"
        ) from error


def _read_numpy(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return np.load(path, allow_pickle=False)
    with np.load(path, allow_pickle=False) as arrays:
        members = arrays.zip.infolist()
        if not all(member.filename.endswith(".npy") for member in members):
            raise UsageError(f"{path} is not NumPy's. If torch.save wrote it, give it a .pt name.")
        require_size(sum(m.file_size for m in members), MOST_INPUT_BYTES, f"the arrays in {path}")
        return dict(arrays)


def _read_torch(file: Path | BytesIO) -> Any:
    import torch  # Only where the inputs need it.

    return torch.load(file, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> Any:
    with safe_open(path, "pt") as file:  # NumPy's side has no bf16.
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def _read_polygraphy(path: Path) -> Any:
    def decode(stored: dict[str, Any]) -> Any:
        match stored:
            case {"polygraphy_class": "ndarray", "array": text}:
                return np.load(BytesIO(base64.b64decode(text)), allow_pickle=False)
            case {"polygraphy_class": _, "tensor": text}:
                return _read_torch(BytesIO(base64.b64decode(text)))
            case {"polygraphy_class": _, "values": inner} | {
                "polygraphy_class": _,
                "outputs": inner,
            }:
                return inner
        return stored

    return json.loads(path.read_bytes(), object_hook=decode)


def _read_proto(path: Path) -> Any:
    tensor = onnx.load_tensor(path)
    return {tensor.name or "arr_0": onnx.numpy_helper.to_array(tensor, str(path.parent))}


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".safetensors": _read_safetensors,
    ".json": _read_polygraphy,
    ".pb": _read_proto,
}
