"""Stage 1. What is being checked: a graph, its inputs and their ranges, and the right answer."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from labkit.check import limits
from labkit.check.generated_inputs import (
    DEFAULT_SIZES,
    SPREADS,
    default_shapes,
    generate_inputs,
    generate_noise,
)
from labkit.check.inputs import conform, read_inputs, resized, spell_declared
from labkit.check.reference import Reference
from labkit.check.shapes_option import read_ranges, spell, spell_range
from labkit.check.sizes import Size, sizes_to_try
from labkit.check.workdir import Feeds, Workdir
from labkit.errors import CrashError, RunError, UsageError, summary
from labkit.files import user_path
from labkit.graph.analysis import declared_shapes, fed_inputs, flatten
from labkit.graph.data_sizes import sized_by_data
from labkit.graph.marks import DATA_SIZED, mark
from labkit.graph.model_file import load_model, weight_files
from labkit.graph.noise import is_random, noise_as_inputs
from labkit.rules.registry import explain
from labkit.shapes import Profile, ProfileSpec, Shape, within

if TYPE_CHECKING:
    from labkit.check.torch_model import TorchModel

_MODELS = "Give an ONNX file, or module:function for a torch model."
# How ONNX Runtime speaks of a node that it has and could not run, unlike one that it lacks.
_BAD_DATA = re.compile(r"Non-zero status code returned while running|ShapeInferenceError")


@dataclass
class ModelUnderTest:
    """`reference` is None if the graph has none, and `no_reference` then says why."""

    label: str
    files: list[Path]
    """The user's own: the ONNX file first, then its weights and any file of inputs."""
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
    data_sized: list[str] = field(default_factory=list)
    """The nodes with a size that depends on the data."""
    corners: list[Feeds] = field(default_factory=list)
    """Inputs that the model runs on: its own, and those at the ends of the range."""

    def find_data_sized(self, model: ir.Model) -> list[str]:
        """Mark them in `model`, which is this graph or a rewrite of it."""
        shapes = {name: array.shape for name, array in self.feeds.items()}
        found = sized_by_data(model, shapes, {n: _values_of(self.feeds[n]) for n in self.values})
        mark(model, DATA_SIZED, found)
        return found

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
        few = {
            n: _values_of(a) for n, a in self.feeds.items() if a.dtype.kind == "i" and a.size < 9
        }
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
        own |= {name: _values_of(self.feeds[name]) for name in self.asked_values}
        sizes = sizes_to_try(ranges, names, self.torch.thresholds if self.torch else ())
        return [size for size in sizes if size.shapes != own]

    def resized_feeds(self, shapes: Mapping[str, Shape]) -> Iterator[Feeds]:
        """The inputs at these sizes; then with smaller integers, which may index what was cut."""
        feeds = _at(self.feeds, shapes, self.asked_values)
        yield feeds
        pairs = (zip(feeds[n].shape, self.feeds[n].shape, strict=True) for n in feeds)
        cut_to = [new for pair in pairs for new, old in pair if new < old]
        indices = [
            n for n, a in feeds.items() if a.dtype.kind == "i" and n not in self.asked_values
        ]
        if cut_to and indices:
            yield feeds | {
                name: np.asarray(feeds[name].clip(max=min(cut_to) - 1)) for name in indices
            }


def open_model(
    model: Any, inputs: Any, shapes: str | ProfileSpec | None, workdir: Workdir
) -> ModelUnderTest:
    if isinstance(model, str | os.PathLike) and not _names_a_function(model):
        given = None if inputs is None else read_inputs(inputs)
        tested = _open_file(user_path(model), os.fspath(model), workdir)
        declared = fed_inputs(tested.model.graph)
        tested.asked, tested.asked_values = read_ranges(shapes, declared)
        if given is None:
            _generate(tested)
            return tested
        tested.feeds = conform(given, declared, tested.notes)
    else:
        tested = _open_torch(model, inputs, shapes, workdir)
    tested.files += [user_path(inputs)] if isinstance(inputs, str | os.PathLike) else []
    _require_inside(tested.feeds, tested.asked, tested.asked_values)
    if fault := _find_reference(tested):
        raise UsageError(f"{tested.label} does not run on these inputs: {fault}")
    if unasked := {n: three for n, three in tested.profile.items() if n not in tested.asked}:
        tested.notes.append(f"Dynamic axes were fixed at the inputs' sizes: {spell(unasked)}.")
    return tested


def _names_a_function(model: str | os.PathLike[str]) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", model)
    return bool(named) and not os.path.lexists(model)


def _open_file(path: Path, label: str, workdir: Workdir) -> ModelUnderTest:
    if not path.is_file():
        raise UsageError(f"{path.absolute()} is not a file. {_MODELS}")
    if path.suffix == ".py":
        raise UsageError(_name_the_function(path, label))
    model = load_model(path)
    files = [path, *weight_files(model)]
    limits.require_within_limits(model, label)
    limits.require_whole(model, label)
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input.
    try:
        workdir.adopt(model)
        flatten(model)
    except (ValueError, RuntimeError, KeyError, IndexError, TypeError) as error:
        raise UsageError(f"{label} is damaged: {summary(error.__cause__ or error)}") from error
    return ModelUnderTest(label, files, model, workdir, as_read=model)


def _name_the_function(path: Path, label: str) -> str:
    found = re.findall(rb"^def ([A-Za-z]\w*)\(\)", path.read_bytes(), re.MULTILINE)
    names = [name.decode() for name in found if name != b"main"] or ["FUNCTION"]
    return (
        f"{label} is Python. Name the function in it that returns the model and its example "
        f"inputs: {' or '.join(f'{label}:{name}' for name in names[:3])}"
    )


def _open_torch(
    model: Any, inputs: Any, shapes: str | ProfileSpec | None, workdir: Workdir
) -> ModelUnderTest:
    # Here, because a check of an ONNX file need not wait for torch to load.
    from labkit.check.torch_model import TorchModel
    from labkit.check.torch_source import load_torch_model

    if isinstance(model, str):
        label, module = model, load_torch_model(model)
    elif not hasattr(model, "named_modules"):
        raise UsageError(
            f"give an ONNX file, 'module:function' or a torch module, not {type(model)}"
        )
    elif inputs is None:
        raise UsageError("a torch module needs example inputs")
    else:
        example = read_inputs(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        label, module, inputs = type(model).__name__, TorchModel(model, example), None
    declared, notes = module.declared_inputs(), []
    if any(part.training for part in module.modules()):
        notes.append("The model was in training mode, and was checked in eval mode.")
    asked, values = read_ranges(shapes, declared)
    if inputs is None:
        feeds = read_inputs(module.example)
        _require_something_in(feeds, {})
        feeds = _at(feeds, {name: three[1] for name, three in (asked | values).items()}, values)
    else:
        feeds = conform(read_inputs(inputs), declared, notes)
    _require_inside(feeds, asked, values)
    _require_something_in(feeds, {})
    module.answer(feeds)
    module.export(feeds, asked, path := workdir.folder / "export" / "exported.onnx")
    notes += module.advice(asked)
    tested = _open_file(path, label, workdir)
    tested.torch, tested.feeds, tested.asked, tested.notes = module, feeds, asked, notes
    tested.asked_values = values
    return tested


def _generate(tested: ModelUnderTest) -> None:
    """Try the default sizes until the model runs, and the spreads until it gives numbers."""
    declared = fed_inputs(tested.model.graph)
    known = {name: three[1] for name, three in tested.asked.items()}
    values = {name: three[1] for name, three in tested.asked_values.items()}
    trials = [default_shapes(declared, known, *sizes) for sizes in DEFAULT_SIZES]
    faults = []
    for shapes in (s for index, s in enumerate(trials) if s not in trials[:index]):
        for spread in SPREADS:
            tested.feeds = _at(generate_inputs(declared, shapes, spread), values, values)
            tested.generated = True
            fault = _find_reference(tested)
            if fault or not (tested.reference and tested.reference.with_nan):
                break
        if not fault:
            if chosen := {n: r for n, r in tested.profile.items() if n not in tested.asked}:
                tested.notes.append(f"No shapes were given, so the default is {spell(chosen)}.")
            return
        faults.append(fault)
    takes = "; ".join(f"{value.name} {spell_declared(value)}" for value in declared)
    raise UsageError(
        f"{tested.label} does not run on generated inputs. Pass --inputs, or --shapes if only "
        f"the sizes are wrong. It takes {takes}. The cause: {faults[0]}"
    )


def _find_reference(tested: ModelUnderTest) -> str | None:
    """Set the reference. Returns what is wrong with its inputs, if anything is."""
    _require_something_in(tested.feeds, {})
    tested.model = model = tested.as_read.clone()
    largest = {name: three[2] for name, three in tested.profile.items()}
    limits.require_tensors_fit(model, largest, {n: x[2] for n, x in tested.asked_values.items()})
    drawn = noise_as_inputs(model, largest, {n: x[2] for n, x in tested.asked_values.items()})
    for name, (kind, count) in drawn.items():
        tested.noise[name] = kind
        tested.feeds[name] = generate_noise(kind, count, seed=list(drawn).index(name))
    tested.data_sized, tested.corners = tested.find_data_sized(model), [tested.feeds]
    tested.reference = tested.no_reference = None
    try:
        tested.reference = Reference.of(model, tested.feeds, tested.workdir)
        _require_something_in(tested.feeds, tested.reference.outputs)
    except CrashError as error:
        tested.no_reference = f"ONNX Runtime crashed: {error}"
    except RunError as error:
        cause = re.sub(
            r"^.*?: \d+ : \w+ : (Load model from \S+ failed:)?|/\S+:\d+ ", "", str(error)
        )
        if blames_inputs(error) and _inputs_could_be_at_fault(tested, cause):
            return cause
        tested.no_reference = f"ONNX Runtime cannot run it: {cause}"
    if node := next(filter(is_random, model.graph.all_nodes()), None):
        tested.reference, tested.no_reference = None, f"node {node.name!r} draws random numbers"
    return None


def blames_inputs(error: Exception) -> bool:
    return bool(_BAD_DATA.search(str(error)))


def _inputs_could_be_at_fault(tested: ModelUnderTest, cause: str) -> bool:
    """Not if they are floats of the only sizes allowed, or if the node is a known trap."""
    free = tested.profile or any(array.dtype.kind in "iu" for array in tested.feeds.values())
    nodes = tested.model.graph.all_nodes()
    return bool(free) and not any(
        f"'{node.name}'" in cause and explain("refusal", node) for node in nodes
    )


def _values_of(array: np.ndarray) -> Shape:
    return tuple(array.ravel().tolist())


def _at(feeds: Feeds, sizes: Mapping[str, Shape], hold_sizes: Collection[str]) -> Feeds:
    """The inputs with these shapes, or for those that `hold_sizes` with these values."""
    return feeds | {
        name: np.array(size, feeds[name].dtype).reshape(-1 if feeds[name].ndim else ())
        if name in hold_sizes
        else resized(feeds[name], size)
        for name, size in sizes.items()
    }


def _require_inside(feeds: Feeds, asked: Profile, values: Profile) -> None:
    for name, three in (asked | values).items():
        what, own = (
            ("values", _values_of(feeds[name])) if name in values else ("shape", feeds[name].shape)
        )
        if not within(own, three):
            raise UsageError(
                f"the input {name!r} has the {what} {own}, which is outside --shapes "
                f"{spell({name: three})}"
            )


def _require_something_in(feeds: Feeds, outputs: Feeds) -> None:
    """One empty input is fine, as a decoder's first cache is. Nothing but empties is not."""
    empty = [name for name, array in feeds.items() if not array.size]
    if empty and (
        len(empty) == len(feeds) or (outputs and not any(a.size for a in outputs.values()))
    ):
        raise UsageError(
            f"the input {empty[0]!r} has the shape {feeds[empty[0]].shape} and holds no value, so "
            "nothing could be compared. Give inputs with at least one sample."
        )
