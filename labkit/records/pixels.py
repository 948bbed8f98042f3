"""The words for an image tensor: its layout, its colours, its scale and how it was resized."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.errors import UsageError

LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW")
COLOURS = {"RGB": 3, "BGR": 3, "RGBA": 4, "BGRA": 4, "grey": 1}
"""Each colour order, with its number of channels."""
RESIZES = ("half_pixel", "align_corners", "asymmetric")
"""Where bilinear resizing puts an output pixel, under ONNX's names."""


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
        except (TypeError, ValueError):
            raise UsageError(f"a normalisation is made of numbers, unlike {self!r}") from None
        if not (mean and std and all(map(math.isfinite, (*mean, *std, scale)))):
            raise UsageError(f"a normalisation is made of finite numbers, unlike {self!r}")
        if min(*std, scale) <= 0:
            raise UsageError(f"std and scale must be above zero, unlike in {self!r}")
        if len({len(mean), len(std)} - {1}) > 1:
            raise UsageError(f"there are {len(mean)} values of mean and {len(std)} of std")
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
