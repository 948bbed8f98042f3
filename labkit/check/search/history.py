"""What a search leaves behind: the evidence that each judge gave, and the steps that were taken.

Evidence is true if the recipe passes. It holds facts, from which ship/ makes the sentences.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from labkit.base.comparing import Comparison
from labkit.base.metrics import Score
from labkit.base.records.bundle import FreeAxis
from labkit.base.records.check import Finding
from labkit.base.shapes import Shape
from labkit.check.problem.reference import Judged
from labkit.check.search.bisection import Boundary, Layer
from labkit.check.search.refusals import Inquiry
from labkit.engine.measure.timings import Timings
from labkit.graph.precision.overflow import Overflow
from labkit.graph.recipe import Recipe
from labkit.graph.rules.rule import Failure

Kind = TypeVar("Kind")
REWRITTEN, ROUNDED, ENGINE = "rewritten graph, CPU", "16-bit rounding, CPU", "engine"


@dataclass(frozen=True)
class Asked:
    """What TensorRT refuses, misreads or would compute wrongly. Without it, `inquiry` is None."""

    recipe: Recipe
    inquiry: Inquiry | None
    findings: list[Finding]
    unconfirmed: list[str] = field(default_factory=list)
    """The codes of the faults that only a GPU could show this TensorRT to have."""

    def __bool__(self) -> bool:
        return not (self.findings or (self.inquiry and self.inquiry.refusals))


@dataclass(frozen=True)
class Overflows:
    """The nodes whose values fp16 cannot hold, and which the recipe has not yet widened."""

    recipe: Recipe
    nodes: frozenset[str]
    harmful: list[Overflow]
    """Those that the model's author should hear of. The others are the conversion's business."""

    def __bool__(self) -> bool:
        return not self.nodes


@dataclass(frozen=True)
class Compared:
    """The samples in turn, up to the first that is wrong, or to a `failure` to run."""

    recipe: Recipe
    what_ran: str
    judged: list[Judged]
    failure: Failure | None = None

    def __bool__(self) -> bool:
        return self.failure is None and all(self.judged)


@dataclass(frozen=True)
class Scored:
    """The metrics over all samples. A `recipe` of None stands for the model as it came."""

    recipe: Recipe | None
    on_engine: bool
    scores: list[Score]

    def __bool__(self) -> bool:
        return not any(score.problem for score in self.scores)


Evidence = Asked | Overflows | Compared | Scored


@dataclass(frozen=True)
class Step:
    """A move, with the recipe that it leads to and the evidence that called for it."""

    move: str
    recipe: Recipe
    fault: Evidence | None = None
    boundary: Boundary[Comparison] | None = None
    """Where bisection found the error to pass the tolerance."""
    upto: int | None = None
    """It is to make so many of the first nodes right. None is for the whole graph."""
    harms: dict[Layer, float | None] = field(default_factory=dict)
    simulated: Scored | None = None
    """The metrics on the CPU, by which the layers were chosen."""
    late: bool = False
    partial: bool = False
    """Whether it is seen to remove much of the error, though perhaps not enough."""


@dataclass(frozen=True)
class Calibrated:
    """`failing` are the operators that this TensorRT is not seen to get right in eight bits."""

    precision: str
    failing: list[str]
    forced: bool
    """Whether the user has them quantised all the same."""
    harms: dict[tuple[str, bool], float] = field(default_factory=dict)
    """For each method, smoothed or not. It is empty if no layer could be quantised."""


@dataclass(frozen=True)
class Timed:
    """The engine beside the original. `absent` has the reason for each thing that did not run."""

    recipe: Recipe
    timings: Timings
    absent: dict[str, str]
    outside_ms: float | None
    layers: list[tuple[tuple[str, ...], float]]
    """For each of the engine's layers, the nodes that it does work for and its milliseconds."""
    onnx_runtime: tuple[list[float], int, int] | None = None
    """Its times, how many nodes it ran on the CPU, and how many it has."""


@dataclass(frozen=True)
class Raced:
    """The milliseconds of each candidate. None is for one that was wrong, or dropped early."""

    candidates: dict[str, float | None]


@dataclass(frozen=True)
class Prepared:
    """A call is padded along `axes` to one of `shapes`. `plan` serves them `gain` times faster."""

    axes: list[FreeAxis]
    shapes: list[dict[str, Shape]] = field(default_factory=list)
    plan: Path | None = None
    gain: float | None = None


@dataclass(frozen=True)
class History:
    """`stuck` is the evidence against the recipe that no move answered, and `cause` says why."""

    recipe: Recipe
    events: tuple[object, ...] = ()
    stuck: Evidence | None = None
    cause: str | None = None

    def then(self, event: object) -> "History":
        recipe = event.recipe if isinstance(event, Step) else self.recipe
        return replace(self, recipe=recipe, events=(*self.events, event))

    def all(self, kind: type[Kind]) -> Iterator[Kind]:
        return (event for event in self.events if isinstance(event, kind))

    def last(self, kind: type[Kind]) -> Kind | None:
        return next(reversed(list(self.all(kind))), None)

    def engine(self) -> Compared | None:
        """What a GPU has shown of the recipe that the history ends in."""
        found = [each for each in self.all(Compared) if each.what_ran == ENGINE]
        same = found and found[-1].recipe == self.recipe
        return found[-1] if same else None
