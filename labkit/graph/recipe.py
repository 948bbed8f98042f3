"""A recipe: every decision that lies between a model's graph and the graph that is built."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from labkit.base.comparing import Tolerance
from labkit.base.records.check import EIGHT_BITS
from labkit.base.records.stored import Row
from labkit.errors import listed

Level = Literal["fp32", "exact", "outside", "cuts"]
Names = frozenset[str]
FOLDING, BODY, CONVERSION = "constant folding", "function body", "version conversion"
STRAIGHTENING = "fixed control flow"
SPLITTING, WIDE_CODES = "split products", "fp32 around 8-bit products"


@dataclass(frozen=True)
class Rewrite:
    """An exact change to the graph. `means` is a rule's code, or one of the four above."""

    means: str
    nodes: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    opsets: tuple[int, ...] = ()
    """For a conversion, the old one and the new."""

    def __str__(self) -> str:
        nodes = f"the {' and '.join(self.operators)} {listed(self.nodes)}"
        if self.means == CONVERSION:
            return f"{CONVERSION}: moved from opset {self.opsets[0]} to {self.opsets[1]}."
        if self.means == FOLDING:
            return f"{FOLDING}: computed the constants at {nodes}."
        if self.means == STRAIGHTENING:
            return f"{STRAIGHTENING}: wrote out the course that is known, at {nodes}."
        if self.means == BODY:
            return f"{BODY}: spelled out {nodes} as ONNX defines it."
        return f"{self.means}: rewrote {nodes}."


@dataclass(frozen=True)
class Bound:
    """A tensor whose values must stay under `ends`, which are broadcast along its last axis.

    Those of a setting must equal them.
    """

    kind: Literal["loudness", "index", "setting"]
    value: str
    signed: bool
    """Whether they may go down to the negative of that, or only to zero."""
    ends: tuple[float, ...] = ()
    table: str = ""
    axes: tuple[int, ...] = ()
    """Without `ends`, the sizes of these axes of the tensor `table` are the ends."""


@dataclass(frozen=True)
class Recipe:
    """A node that none of the levels names is in `precision`, or in fp16 beside eight bits."""

    precision: str = "fp32"
    rewrites: tuple[Rewrite, ...] = ()
    quantized: Names = frozenset()
    """In eight bits, unless a level below names them too."""
    fp32: Names = frozenset()
    """In fp32, where TensorRT rounds a product's operands to TF32."""
    exact: Names = frozenset()
    """In fp32, with each product split so that TF32 loses nothing."""
    outside: Names = frozenset()
    """In torch, on the GPU."""
    by_data: Names = frozenset()
    """Sized by what the data selects. They stay in fp32, and go outside if anything does."""
    cuts: Names = frozenset()
    """Their results are made outputs, across which TensorRT cannot fuse."""
    respelled: bool = False
    """Whether its 16-bit nodes are in the spellings that have faster kernels."""
    fp32_sums: bool = False
    """Whether its 16-bit products are in a spelling that sums in fp32."""
    needless: Names = frozenset()
    """The workarounds, of SPLITTING and WIDE_CODES, that this TensorRT is seen not to need."""
    calibration: str | None = None
    smooth: bool = False
    bounds: tuple[Bound, ...] = ()
    """What the graph tests at each run."""
    tolerance: Tolerance | None = None
    """What the outputs are held to, if not to the tolerance of the graph's own types."""
    ranges: Any = field(default=None, compare=False)
    """What the calibration measured. New weights need it again, so it is not stored."""

    @property
    def floats(self) -> str:
        """The precision of the nodes that no level names."""
        return "fp16" if self.precision in EIGHT_BITS else self.precision

    def plus(self, level: Level, names: Iterable[str | None]) -> "Recipe":
        added = getattr(self, level) | {name for name in names if name}
        if level == "outside" and added:
            added |= self.by_data
        return replace(self, **{level: added})

    def plainly_spelled(self) -> "Recipe":
        """With no spelling that was chosen for speed or for its sums."""
        return replace(self, respelled=False, fp32_sums=False)

    def as_written(self) -> "Recipe":
        """Its rewrites and its cut, with the types that the graph came in."""
        return Recipe(rewrites=self.rewrites, outside=self.outside, by_data=self.by_data)

    def as_built(self) -> "Recipe":
        """Only what shapes the graph, so that recipes which share one share its build."""
        return replace(self, tolerance=None)

    def as_dict(self) -> Row:
        stored = msgspec.to_builtins(replace(self, ranges=None, tolerance=None), order="sorted")
        return {key: value for key, value in stored.items() if value}

    @classmethod
    def from_dict(cls, stored: Row) -> "Recipe":
        return msgspec.convert(stored, cls)
