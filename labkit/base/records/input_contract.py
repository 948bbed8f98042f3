"""The input contract: what the values of an image input mean."""

import json
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.errors import UsageError

LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW")
COLOURS = {"RGB": 3, "BGR": 3, "RGBA": 4, "BGRA": 4, "grey": 1}
"""Each colour order, with its number of channels."""
RESIZES = ("half_pixel", "align_corners", "asymmetric")
"""Where bilinear resizing puts an output pixel, under ONNX's names."""
if TYPE_CHECKING:  # An engine's record holds contracts too, and running one needs no ONNX library.
    import onnx_ir as ir

METADATA_KEY = "labkit.input_contracts"
_CHOICES = {
    "layout": LAYOUTS,
    "colour": tuple(COLOURS),
    "resize": RESIZES,
    "applied_by": ("caller", "engine"),
}


@dataclass(frozen=True)
class Normalisation:
    """(pixel * scale - mean) / std, for pixels from 0 to 255.

    `mean` and `std` are one number, or one for each channel in the network's colour order.
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255

    def __post_init__(self) -> None:
        try:
            mean, std = (tuple(map(float, np.ravel(part))) for part in (self.mean, self.std))
            scale = float(self.scale)
            paired = np.broadcast(mean, std).size
        except (TypeError, ValueError):
            paired = 0
        if not (paired and np.isfinite([*mean, *std, scale]).all() and min(*std, scale) > 0):
            raise UsageError(
                "a normalisation is made of finite numbers, with std and scale above zero, and "
                f"one mean and std or one for each channel; unlike {self!r}"
            )
        for name, value in {"mean": mean, "std": std, "scale": scale}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, given: "Normalisation | Mapping[str, Any]") -> "Normalisation":
        if isinstance(given, Normalisation):
            return given
        if not isinstance(given, Mapping) or given.keys() - {"mean", "std", "scale"}:
            raise UsageError(f"a normalisation is a dict of mean, std and scale, not {given!r}")
        return cls(**given)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The same map as pixel * gain + offset."""
        mean, std = np.broadcast_arrays(np.array(self.mean), np.array(self.std))
        return self.scale / std, -mean / std

    def same_as(self, other: "Normalisation") -> bool:
        """Whether both give the same values, however they are spelt."""
        ours, theirs = np.array(self.affine()), np.array(other.affine())
        comparable = ours.shape == theirs.shape or 1 in (ours.shape[1], theirs.shape[1])
        return comparable and np.allclose(ours, theirs, rtol=1e-5, atol=1e-9)

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:g}" for v in np.ravel(part)) for part in (self.mean, self.std))
        return f"(pixel / {1 / self.scale:g} - [{mean}]) / [{std}]"


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def spelt(what: str, word: Any, choices: Collection[str]) -> str:
    """The choice that `word` names, in either case."""
    wanted = str(word).lower().replace("gray", "grey")
    for choice in choices:
        if choice.lower() == wanted:
            return choice
    raise UsageError(f"{what} cannot be {word!r}. Choose from: {', '.join(choices)}")


@dataclass(frozen=True)
class InputContract:
    """The first five fields describe the tensor that is fed. None in `shape` is a free axis.

    `normalisation` and `resize` are what happens between the camera and the network, and
    `applied_by` says whose job that is: the "caller"'s or the "engine"'s.
    """

    name: str
    layout: str
    dtype: str
    shape: tuple[int | None, ...]
    colour: str
    normalisation: Normalisation | None = None
    resize: str | None = None
    applied_by: str = "caller"

    def __post_init__(self) -> None:
        for name, value in _tidied(self).items():
            object.__setattr__(self, name, value)
        if len(self.shape) != len(self.layout):
            raise UsageError(
                f"the shape {_words(self.shape)} does not fit the layout {self.layout}"
            )
        channels = self.shape[self.layout.index("C")] if "C" in self.layout else 1
        if channels != COLOURS[self.colour]:
            raise UsageError(
                f"{self.colour} has {COLOURS[self.colour]} channel(s), but {_words(self.shape)} "
                f"as {self.layout} has {channels or 'any number'}"
            )

    def as_dict(self) -> dict[str, Any]:
        """As it reads back from JSON."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "InputContract":
        given = _tidied(stored)
        if missing := [f.name for f in fields(cls) if f.default is MISSING and f.name not in given]:
            raise UsageError(f"the input contract lacks {', '.join(missing)}")
        return cls(**given)

    @classmethod
    def of_model(cls, model: "ir.Model", name: str | None) -> "InputContract | None":
        """The contract of the input `name`, if it has one."""
        return stored_contracts(model).get(name or "")

    def store_in(self, model: "ir.Model") -> None:
        """Put it in the model's metadata, in place of any for the same input."""
        if not self._describes(model):
            fed = (value for value in model.graph.inputs if not value.is_initializer())
            has = "; ".join(f"{v.name!r}, {v.dtype} {v.shape}" for v in fed)
            raise UsageError(
                f"the contract is for {self.name!r}, {self.dtype} {_words(self.shape)}, "
                f"but the model takes {has}"
            )
        contracts = stored_contracts(model) | {self.name: self}
        model.metadata_props[METADATA_KEY] = json.dumps([c.as_dict() for c in contracts.values()])

    def require(self, stated: "Mapping[str, Any] | InputContract") -> None:
        """Raise unless every field that the caller states agrees with this contract."""
        given = _tidied(stated)
        faults = [
            f"{name} is {_words(getattr(self, name))}, not {_words(value)}"
            for name, value in given.items()
            if not _agree(getattr(self, name), value)
        ]
        if faults:
            raise UsageError(f"the input contract is broken: {'; '.join(faults)}. {self}")

    def __str__(self) -> str:
        steps = [f"resizes bilinearly ({self.resize})"] if self.resize else []
        steps += [f"normalises as {self.normalisation}"] if self.normalisation else []
        work = f" The {self.applied_by} {' and '.join(steps)}." if steps else ""
        tensor = f"{self.dtype} {self.colour} image, {self.layout} {_words(self.shape)}"
        return f"Input {self.name!r} takes a {tensor}.{work}"

    def _describes(self, model: "ir.Model") -> bool:
        value = next((v for v in model.graph.inputs if v.name == self.name), None)
        if value is None or value.dtype is None or value.dtype.numpy().name != self.dtype:
            return False
        return value.shape is None or _agree(free_or_fixed(value.shape), self.shape)


Statement = InputContract | Mapping[str, Any]


def free_or_fixed(shape: "ir.Shape") -> tuple[int | None, ...]:
    """A graph's shape with None for each free axis. Some exporters write -1 or 0 there."""
    return tuple(size if isinstance(size, int) and size > 0 else None for size in shape)


def stored_contracts(model: "ir.Model") -> dict[str, InputContract]:
    """By input name. Other tools keep the metadata when they replace an input, which voids it."""
    try:
        entries = json.loads(model.metadata_props.get(METADATA_KEY, "[]"))
        contracts = [InputContract.from_dict(entry) for entry in entries]
    except (ValueError, TypeError) as error:
        raise UsageError(f"the model's metadata {METADATA_KEY} is damaged: {error}") from error
    return {contract.name: contract for contract in contracts if contract._describes(model)}


def require_contracts(
    contracts: Mapping[str, InputContract], stated: Statement | Sequence[Statement]
) -> None:
    """Hold each statement to the contract that it names. With one contract it needs no name."""
    for statement in stated if isinstance(stated, list | tuple) else [stated]:
        given = _tidied(statement)
        name = next(iter(contracts)) if len(contracts) == 1 else given.get("name")
        if not isinstance(name, str) or name not in contracts:
            raise UsageError(
                f"the inputs with a contract are {list(contracts)}, so give one of those as the "
                f"statement's 'name', not {name!r}"
            )
        contracts[name].require(given)


def _tidied(given: object) -> dict[str, Any]:
    given = vars(given) if isinstance(given, InputContract) else given
    known = [field.name for field in fields(InputContract)]
    if not isinstance(given, Mapping):
        raise UsageError(f"an input contract is a dict with keys from {known}, not {given!r}")
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"an input contract has no field {unknown}, only: {', '.join(known)}")
    return {name: _tidy(name, value) for name, value in given.items()}


def _tidy(field: str, value: Any) -> Any:
    if value is None and field in ("normalisation", "resize"):
        return None
    if field in _CHOICES:
        return spelt(field, value, _CHOICES[field])
    if field == "normalisation":
        return Normalisation.of(value)
    if field == "dtype":
        return str(np.dtype(value) if isinstance(value, type) else value).removeprefix("torch.")
    return checked_shape(value) if field == "shape" else value


def checked_shape(given: Any) -> tuple[int | None, ...]:
    try:
        shape = tuple(None if size in (None, -1) else operator.index(size) for size in given)
        if all(size is None or size > 0 for size in shape):
            return shape
    except TypeError:
        pass
    raise UsageError(f"a shape is whole numbers above zero, or None for a free axis; not {given!r}")


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Normalisation) or isinstance(theirs, Normalisation):
        untouched = Normalisation(scale=1)
        return (ours or untouched).same_as(theirs or untouched)
    if isinstance(ours, tuple):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(size in (None, other) for size, other in pairs)
    return ours == theirs


def _words(value: Any) -> str:
    if isinstance(value, tuple):
        return "×".join(str(size or "any") for size in value)
    return "none" if value is None else str(value)
