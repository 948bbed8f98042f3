"""manifest.json: what a bundle holds, how it is called, and where it has been verified."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from labkit.base.comparing import Tolerance
from labkit.base.files import StrPath, cache_dir, digest, sha256, strict_json, user_path
from labkit.base.records.stored import NewerFormatError, Row, from_known_keys, require_format
from labkit.base.shapes import Shape
from labkit.errors import EngineRefusedError, UsageError

FORMAT = 1
BUNDLE, MANIFEST, GRAPH, ENGINE = "bundle", "manifest.json", "model.onnx", "model.plan"
KERNELS = "kernels"
"""What TensorRT-RTX has compiled, which a check hands on to the first load."""
ALARM = "labkit_alarm"
"""The output by which a guarded graph tells that it must not be believed."""
ENCODER, CACHE, CHUNK = "encoder", "labkit_cache", 32
"""A decoder's folder for its encoder's bundle, the stem of its cache's inputs, its least chunk."""
STATE, NEW_STATE, FIRST_STATE = "labkit_state.", "labkit_new_state.", "state.npz"
"""How the inputs and outputs that carry a model's state begin, and the file of its first value."""
_SIDES = "inputs/", "outputs/", "between/"
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class FreeAxis:
    """An axis that these inputs share, along which padding changes none of the outputs.

    A mask is padded with its entry in `fills`. If it `splits`, the rows are independent too.
    """

    inputs: dict[str, int]
    outputs: dict[str, list[int]] = field(default_factory=dict)
    fills: dict[str, int] = field(default_factory=dict)
    splits: bool = False

    def size_in(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """0 if the inputs disagree."""
        first, *others = {shapes[name][index] for name, index in self.inputs.items()}
        return 0 if others else first

    def resized(self, shapes: Mapping[str, Sequence[int]], size: int) -> dict[str, Shape]:
        return {
            name: tuple(size if i == self.inputs.get(name) else own for i, own in enumerate(shape))
            for name, shape in shapes.items()
        }


@dataclass(frozen=True)
class Decoding:
    """A model whose graph is one step. A cache is 2 × layers, heads, tokens, width."""

    name: str
    config: Row
    generation: Row
    axes: dict[str, Any]
    """The min, opt and max of the batch, the tokens and an encoder's source."""
    dtype: str
    cache: list[int] = field(default_factory=list)
    takes_positions: bool = False
    counts_padding: bool = True
    """Whether a masked token has a position, in a call that gives none."""
    cross: list[int] = field(default_factory=list)
    source: str = ""
    source_width: int = 0
    masks_source: bool = False

    @property
    def batches(self) -> list[int]:
        return sorted(set(self.axes["batch"]))

    @property
    def length(self) -> int:
        return self.axes["tokens"][2]

    @property
    def chunk(self) -> int:
        """The tokens of a prompt that one step takes."""
        return max(2, min(max(self.axes["tokens"][1], CHUNK), self.length // 2))


@dataclass(frozen=True)
class Manifest:
    """docs/bundles.md describes each key."""

    model: str
    precision: str
    tolerance: float
    tensorrt: str
    gpu: str | None
    inputs: dict[str, list[list[int]]]
    values: dict[str, list[list[int]]]
    outputs: list[str]
    noise: dict[str, str]
    call: Row
    parts: list[str]
    static: list[str]
    outside: list[str]
    tests: list[str]
    trtexec: str | None
    tensors: dict[str, Row] = field(default_factory=dict)
    metrics: list[Row] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    output_tolerances: dict[str, float] = field(default_factory=dict)
    alarms: list[str] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)
    padding: list[Row] = field(default_factory=list)
    prepared: list[dict[str, list[int]]] = field(default_factory=list)
    decoder: Row | None = None
    encoder: str | None = None
    recipe: Row | None = None
    files: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    @property
    def limits(self) -> Tolerance:
        return Tolerance(self.tolerance, "The bundle's.", tuple(self.output_tolerances.items()))

    @property
    def free_axes(self) -> list[FreeAxis]:
        return [FreeAxis(**axis) for axis in self.padding]

    @property
    def checksum(self) -> str:
        return _checksum(asdict(self))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """It lists every file that the folder holds by now."""
    files = {f.name: sha256(f) for f in sorted(folder.iterdir()) if f.is_file()}
    stored = asdict(manifest) | {"files": files}
    text = strict_json(stored | {"checksum": _checksum(stored)})
    (folder / MANIFEST).write_text(text, "utf-8", "backslashreplace")


def read_manifest(bundle: StrPath) -> Manifest:
    """Refuses a bundle in which anything is missing or has changed."""
    folder = user_path(bundle)
    if not (folder / MANIFEST).is_file():
        inner = (folder / BUNDLE / MANIFEST).is_file()
        advice = f"Give {folder / BUNDLE}." if inner else "labkit check writes one to <out>/bundle."
        raise UsageError(f"{folder} is not a bundle: it has no {MANIFEST}. {advice}")
    try:
        stored = require_format(json.loads((folder / MANIFEST).read_bytes()), FORMAT, MANIFEST)
        if stored.pop("checksum") != _checksum(stored):
            raise ValueError("it is not as it was written")
        manifest = from_known_keys(Manifest, stored)
        used = {GRAPH, *manifest.parts, *manifest.static, *manifest.tests, *manifest.samples}
        used |= {FIRST_STATE} if manifest.call.get("state") else set()
        if used - manifest.files.keys() or any(Path(name).name != name for name in manifest.files):
            raise ValueError("it names a file that is not the bundle's")
    except NewerFormatError as error:
        raise EngineRefusedError(f"refusing {folder}: a newer labkit wrote it. {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _damaged(folder, f"{MANIFEST} is damaged ({error})") from error
    for name, expected in manifest.files.items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if sha256(folder / name) != expected:
            raise _damaged(folder, f"{name} is damaged: its bytes are not those that were checked")
    return manifest


def home_of(checksum: str, tensorrt: str, gpu: str | None) -> Path:
    """Where a board keeps what it has built and compiled for a bundle."""
    return cache_dir() / "bundles" / digest([checksum, (tensorrt, gpu)])[:32]


def parts_in(folder: Path | None) -> list[Path]:
    """The engines and ONNX files that a build has written, in running order."""
    files = sorted(folder.iterdir()) if folder else []
    return [file for file in files if file.suffix in (".plan", ".onnx") and file.name != GRAPH]


def read_test(file: Path) -> tuple[Arrays, ...]:
    """The inputs, the outputs that they should give, and what a hybrid's parts hand each other."""
    with np.load(file, allow_pickle=False) as arrays:
        return tuple(
            {name.removeprefix(side): arrays[name] for name in arrays if name.startswith(side)}
            for side in _SIDES
        )


def read_state(folder: Path) -> Arrays:
    with np.load(folder / FIRST_STATE, allow_pickle=False) as arrays:
        return dict(arrays)


def write_test(file: Path, *sides: Arrays) -> None:
    pairs = zip(_SIDES, sides, strict=True)
    write_arrays(file, {side + name: a for side, each in pairs for name, a in each.items()})


def write_arrays(file: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As np.savez does, which keeps some names for its own arguments."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def _checksum(stored: Row) -> str:
    """Of the content, so that an editor's or git's line endings do no harm."""
    return digest(json.dumps(stored, sort_keys=True))


def _damaged(folder: Path, cause: str) -> EngineRefusedError:
    return EngineRefusedError(f"refusing {folder}: {cause}. Copy it again, or repeat the check.")
