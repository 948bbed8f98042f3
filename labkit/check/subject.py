"""What is being checked: a graph, its inputs and their ranges, and the right answer."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from labkit.check import limits
from labkit.check.bench import Bench, Feeds
from labkit.check.feeds import (
    conform,
    is_fixed,
    read_inputs,
    require_shapes,
    resized,
    spell_declared,
)
from labkit.check.made_up import DEFAULT_SIZES, SPREADS, default_shapes, make_up
from labkit.check.reference import Reference
from labkit.check.shape_spec import Profile, read_shapes, spell
from labkit.check.traps import trap_at
from labkit.check.worker import CrashError
from labkit.engine.options import ProfileSpec
from labkit.errors import RunError, UsageError, summary
from labkit.graph.analysis import fed_inputs, flatten, is_standard
from labkit.graph.model_file import load_model, weight_files
from labkit.graph.shapes import pinned

if TYPE_CHECKING:
    from labkit.check.torch_model import TorchModel

# How ONNX Runtime speaks of a node that it has and could not run, unlike one that it lacks.
_BAD_DATA = re.compile(r"Non-zero status code returned while running|ShapeInferenceError")


@dataclass
class Subject:
    """`reference` is None if the graph has none, and `no_reference` then says why."""

    label: str
    files: list[Path]
    """The ONNX file, then its weights."""
    model: ir.Model
    torch: "TorchModel | None" = None
    feeds: Feeds = field(default_factory=dict)
    generated: bool = False
    asked: Profile = field(default_factory=dict)
    reference: Reference | None = None
    no_reference: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def profile(self) -> Profile:
        """The range of each dynamic input. Without --shapes it is the one shape that was fed."""
        return {
            name: self.asked.get(name) or (self.feeds[name].shape,) * 3
            for name in _dynamic(fed_inputs(self.model.graph))
        }

    def describe_inputs(self) -> list[dict[str, Any]]:
        ranges = {name: spell({"": three})[1:] for name, three in self.profile.items()}
        return [
            {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
            | {"range": ranges.get(name), "generated": self.generated}
            for name, array in self.feeds.items()
        ]

    def corners(self) -> Iterator[tuple[str, Feeds]]:
        """The inputs cropped or repeated to each end of the range."""
        for index, end in ((0, "smallest"), (2, "largest")):
            shapes = {name: three[index] for name, three in self.profile.items()}
            if any(self.feeds[name].shape != shape for name, shape in shapes.items()):
                yield end, self.feeds | {n: resized(self.feeds[n], s) for n, s in shapes.items()}


def open_subject(
    model: Any, inputs: Any, shapes: str | ProfileSpec | None, bench: Bench
) -> Subject:
    if isinstance(model, str | os.PathLike) and not _names_a_function(model):
        given = None if inputs is None else read_inputs(inputs)
        subject = _open_file(Path(model).expanduser(), os.fspath(model), bench)
        declared = fed_inputs(subject.model.graph)
        subject.asked = read_shapes(shapes, [v.name or "" for v in declared]) if shapes else {}
        _require_ranges(subject.asked, declared)
        if given is None:
            _generate(subject, bench)
            return subject
        subject.feeds = conform(given, declared, subject.notes)
    else:
        subject = _open_torch(model, inputs, shapes, bench)
    _require_inside(subject.feeds, subject.asked)
    if fault := _find_reference(subject, bench):
        raise UsageError(f"{subject.label} does not run on these inputs: {fault}")
    if unasked := {n: three for n, three in subject.profile.items() if n not in subject.asked}:
        subject.notes.append(f"Dynamic axes were fixed at the inputs' sizes: {spell(unasked)}.")
    return subject


def _names_a_function(model: str | os.PathLike[str]) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", model)
    return bool(named) and not os.path.lexists(model)


def _open_file(path: Path, label: str, bench: Bench) -> Subject:
    model = load_model(path)
    files = [path, *weight_files(model)]
    limits.require_within_limits(model, label)
    limits.require_whole(model, label)
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input.
    try:
        bench.adopt(model)
        flatten(model)
    except (ValueError, RuntimeError, KeyError, IndexError, TypeError) as error:
        raise UsageError(f"{label} is damaged: {summary(error.__cause__ or error)}") from error
    return Subject(label, files, model)


def _open_torch(model: Any, inputs: Any, shapes: str | ProfileSpec | None, bench: Bench) -> Subject:
    # Here, because a check of an ONNX file need not wait for torch to load.
    from labkit.check.torch_model import TorchModel, load_torch_model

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
    asked = read_shapes(shapes, list(module.example)) if shapes else {}
    _require_ranges(asked, declared)
    if inputs is None:
        feeds = module.example_feeds()
        feeds |= {name: resized(feeds[name], three[1]) for name, three in asked.items()}
    else:
        feeds = conform(read_inputs(inputs), declared, notes)
    _require_inside(feeds, asked)
    module.answer(feeds)
    module.export(feeds, asked, path := bench.folder / "export" / "exported.onnx")
    subject = _open_file(path, label, bench)
    subject.torch, subject.feeds, subject.asked, subject.notes = module, feeds, asked, notes
    return subject


def _generate(subject: Subject, bench: Bench) -> None:
    """Try the default sizes until the model runs, and the spreads until it gives numbers."""
    declared = fed_inputs(subject.model.graph)
    known = {name: three[1] for name, three in subject.asked.items()}
    trials = [default_shapes(declared, known, *sizes) for sizes in DEFAULT_SIZES]
    faults = []
    for shapes in (s for index, s in enumerate(trials) if s not in trials[:index]):
        for spread in SPREADS:
            subject.feeds, subject.generated = make_up(declared, shapes, spread), True
            fault = _find_reference(subject, bench)
            if fault or not (subject.reference and subject.reference.with_nan):
                break
        if not fault:
            if chosen := {n: r for n, r in subject.profile.items() if n not in subject.asked}:
                subject.notes.append(f"No shapes were given, so the default is {spell(chosen)}.")
            return
        faults.append(fault)
    takes = "; ".join(f"{value.name} {spell_declared(value)}" for value in declared)
    raise UsageError(
        f"{subject.label} does not run on generated inputs. Pass --inputs, or --shapes if only "
        f"the sizes are wrong. It takes {takes}. The cause: {faults[0]}"
    )


def _find_reference(subject: Subject, bench: Bench) -> str | None:
    """Set the subject's reference. Returns what is wrong with its inputs, if anything is."""
    model = subject.model
    shapes = {name: subject.feeds[name].shape for name in subject.profile}
    limits.require_tensors_fit(pinned(model, shapes) if shapes else model)
    subject.reference = subject.no_reference = None
    try:
        subject.reference = Reference.of(model, subject.feeds, bench)
    except CrashError as error:
        subject.no_reference = f"ONNX Runtime {error}"
    except RunError as error:
        cause = re.sub(
            r"^.*?: \d+ : \w+ : (Load model from \S+ failed:)?|/\S+:\d+ ", "", str(error)
        )
        if _BAD_DATA.search(cause) and _inputs_could_be_at_fault(subject, cause):
            return cause
        subject.no_reference = f"ONNX Runtime cannot run it: {cause}"
    if node := next(filter(_is_random, model.graph.all_nodes()), None):
        subject.reference, subject.no_reference = None, f"node {node.name!r} draws random numbers"
    return None


def _inputs_could_be_at_fault(subject: Subject, cause: str) -> bool:
    """Not if they are floats of the only sizes allowed, or if the node is a known trap."""
    free = subject.profile or any(array.dtype.kind in "iu" for array in subject.feeds.values())
    nodes = subject.model.graph.all_nodes()
    return bool(free) and not any(f"'{node.name}'" in cause and trap_at(node) for node in nodes)


def _is_random(node: ir.Node) -> bool:
    return is_standard(node) and node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def _dynamic(inputs: list[ir.Value]) -> list[str]:
    return [v.name or "" for v in inputs if v.shape is None or not all(map(is_fixed, v.shape))]


def _require_ranges(asked: Profile, declared: list[ir.Value]) -> None:
    for index in range(3):
        shapes = {name: three[index] for name, three in asked.items()}
        require_shapes(shapes, declared, "--shapes gives")
        size = 4 * sum(map(math.prod, shapes.values()))
        limits.require_size(size, limits.MOST_INPUT_BYTES, "inputs of these --shapes")


def _require_inside(feeds: Feeds, asked: Profile) -> None:
    for name, (low, _, high) in asked.items():
        shape = feeds[name].shape
        axes = zip(low, shape, high, strict=False)
        if len(shape) != len(low) or not all(a <= size <= b for a, size, b in axes):
            raise UsageError(
                f"the input {name!r} has the shape {shape}, which is outside --shapes "
                f"{spell({name: asked[name]})}"
            )
