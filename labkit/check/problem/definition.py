"""What is being checked: a graph, its inputs and their ranges, and the right answer."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from labkit.base.records.bundle import STATE
from labkit.base.shapes import Profile, Shape
from labkit.check.problem.data.data_set import DataSet
from labkit.check.problem.inputs import resized
from labkit.check.problem.reference import Reference, Sample
from labkit.check.problem.sizes import BETWEEN, Size, sizes_to_try, spell_range
from labkit.check.problem.stream import Stream
from labkit.check.problem.workdir import Feeds, Workdir
from labkit.graph.analysis import DATA_SIZED, declared_shapes, mark, marked
from labkit.graph.shapes import predicted_sizes, sized_by_data

if TYPE_CHECKING:
    from labkit.check.problem.decoder import Decoder
    from labkit.check.problem.scoring import Target
    from labkit.check.problem.torch_model import TorchModel

LOUDEST = "loudest samples"


@dataclass(frozen=True)
class Problem:
    """`reference` is None if the graph has none, and `no_reference` then says why."""

    label: str
    files: list[Path]
    """The user's own: the ONNX file first, then its weights and any inputs or reference."""
    model: ir.Model
    workdir: Workdir
    torch: "TorchModel | None" = None
    feeds: Feeds = field(default_factory=dict)
    generated: bool = False
    asked: Profile = field(default_factory=dict)
    asked_values: Profile = field(default_factory=dict)
    """What --shapes gives for inputs whose values are sizes."""
    reference: Reference | None = None
    no_reference: str | None = None
    notes: list[str] = field(default_factory=list)
    as_read: ir.Model = field(kw_only=True)
    """`model` before its random nodes became the inputs in `noise`, which gives each one's kind."""
    noise: dict[str, str] = field(default_factory=dict)
    by_data: frozenset[str] = frozenset()
    """The nodes with a size that depends on the data, and that no earlier engine could predict."""
    samples: list[Sample] = field(default_factory=list)
    """All that a recipe is held to: first the inputs, then other sizes and the loudest samples."""
    data: DataSet | None = None
    """All the samples that were given. `feeds` is the first."""
    target: "Target | None" = None
    stream: Stream | None = None
    """For a model that carries state, in itself or in its inputs."""
    prepared: list[dict[str, Shape]] = field(default_factory=list)
    """The shapes at which it is going to be called, if those are known."""
    decoder: "Decoder | None" = None
    """The model that generates, if `torch` is one of its steps."""

    def find_data_sized(self, model: ir.Model) -> frozenset[str]:
        """Mark all such nodes in this graph or a rewrite of it, and return its `by_data`."""
        shapes = {name: array.shape for name, array in self.feeds.items()}
        values = {name: values_in(self.feeds[name]) for name in self.values}
        mark(model, DATA_SIZED, found := sized_by_data(model, shapes, values))
        if predicted := [value.name or "" for value in predicted_sizes(model)]:
            found = sized_by_data(model, shapes, values, predicted)
        return frozenset(found)

    @property
    def data_sized(self) -> bool:
        return bool(marked(self.model.graph, DATA_SIZED))

    @property
    def corners(self) -> list[Feeds]:
        """Inputs that the model runs on: its own, and those at the ends of the range."""
        ends = [each.feeds for each in self.samples if each.kind not in (BETWEEN, LOUDEST)]
        return ends or [self.feeds]

    @property
    def profile(self) -> Profile:
        """The range of each dynamic input. Without --shapes it is the one shape that was fed."""
        return {
            name: self.asked.get(name) or (self.feeds[name].shape,) * 3
            for name, shape in declared_shapes(self.model.graph).items()
            if shape is None or -1 in shape
        }

    @property
    def values(self) -> Profile:
        """The range of each input that could hold sizes. Without --shapes it is what was fed."""
        few = {n: values_in(a) for n, a in self.feeds.items() if a.dtype.kind == "i" and a.size < 9}
        few = {name: each for name, each in few.items() if not name.startswith(STATE)}
        return {name: (each, each, each) for name, each in few.items()} | self.asked_values

    def describe_inputs(self) -> list[dict[str, Any]]:
        ranges = {name: spell_range(three) for name, three in self.profile.items()}
        ranges |= {name: f"values {spell_range(x)}" for name, x in self.asked_values.items()}
        return [
            {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
            | {"range": ranges.get(name), "generated": self.generated or name in self.noise}
            for name, array in self.feeds.items()
        ]

    def sizes(self) -> list[Size]:
        """Those to try, besides the inputs' own."""
        ranges = self.asked | self.asked_values
        names = {
            value.name or "": [
                getattr(axis, "value", None) or i for i, axis in enumerate(value.shape)
            ]
            for value in self.model.graph.inputs
            if value.name in self.asked and value.shape is not None
        }
        own = {name: self.feeds[name].shape for name in self.asked}
        own |= {name: values_in(self.feeds[name]) for name in self.asked_values}
        sizes = sizes_to_try(ranges, names)
        sizes = [size for size in sizes if size.shapes in self.prepared or not self.prepared]
        return [size for size in sizes if size.shapes != own]

    def sizes_outside_guards(self) -> Iterator[Size]:
        """Those in the range at which a torch model's export assumed something false."""
        assert self.torch is not None
        ranges = {
            (name, axis): range(max(low, 1), high + 1)
            for name, three in self.asked.items()
            for axis, (low, _, high) in enumerate(zip(*three, strict=True))
        }
        for sizes in self.torch.guards.broken(ranges, far=True):
            shapes = {
                name: tuple(sizes.get((name, axis), own) for axis, own in enumerate(three[1]))
                for name, three in self.asked.items()
            }
            yield Size(BETWEEN, shapes, promised=False)

    def every_size(self) -> Iterator[Size]:
        """Each range of sizes from its low end up, with the others at their opt."""
        axes = {name: list(zip(*three, strict=True)) for name, three in self.asked.items()}
        ranges = {axis for each in axes.values() for axis in each if axis[0] < axis[2]}
        for step in range(max((high - low + 1 for low, _, high in ranges), default=0)):
            for moved in sorted(axis for axis in ranges if axis[0] + step <= axis[2]):
                shapes = {
                    name: tuple(axis[0] + step if axis == moved else axis[1] for axis in each)
                    for name, each in axes.items()
                }
                yield Size(BETWEEN, shapes, promised=False)

    def resized_feeds(self, shapes: Mapping[str, Shape]) -> Iterator[Feeds]:
        """The inputs at these sizes; then with integers capped or sorted, as a model may need."""
        feeds = at_sizes(self.feeds, shapes, self.asked_values)
        yield feeds
        if self.stream:  # A cache has more room at the start.
            yield feeds | self.stream.first
        pairs = (zip(feeds[n].shape, self.feeds[n].shape, strict=True) for n in feeds)
        cut_to = [new for pair in pairs for new, old in pair if new < old]
        indices = [
            n for n, a in feeds.items() if a.dtype.kind == "i" and n not in self.asked_values
        ]
        for most in _bounds(cut_to) if indices else ():
            yield feeds | {name: np.asarray(feeds[name].clip(max=most)) for name in indices}
        if rows := [n for n in indices if feeds[n].ndim == 1 and n in shapes and feeds[n].size]:
            yield feeds | {name: np.sort(feeds[name])[::-1].copy() for name in rows}


def _bounds(sizes: Collection[int]) -> list[int]:
    """The largest index that fits them all, and then each as a length."""
    return [min(sizes) - 1, *sorted(set(sizes), reverse=True)] if sizes else []


def values_in(array: np.ndarray) -> Shape:
    return tuple(array.ravel().tolist())


def at_sizes(feeds: Feeds, sizes: Mapping[str, Shape], hold_sizes: Collection[str]) -> Feeds:
    """The inputs with these shapes, or for those that `hold_sizes` with these values."""
    return feeds | {
        name: np.array(size, feeds[name].dtype).reshape(-1 if feeds[name].ndim else ())
        if name in hold_sizes
        else resized(feeds[name], size)
        for name, size in sizes.items()
    }
