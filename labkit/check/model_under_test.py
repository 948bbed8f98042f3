"""Stage 1. What is being checked: a graph, its inputs and their ranges, and the right answer."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from labkit.check import limits
from labkit.check.generated_inputs import DEFAULT_SIZES, SPREADS, default_shapes, generate_inputs
from labkit.check.inputs import conform, read_inputs, require_shapes, resized, spell_declared
from labkit.check.reference import Reference
from labkit.check.shapes_option import read_shapes, spell, spell_range
from labkit.check.workdir import Feeds, Workdir
from labkit.errors import CrashError, RunError, UsageError, summary
from labkit.graph.analysis import declared_shapes, fed_inputs, flatten, is_standard
from labkit.graph.model_file import load_model, weight_files
from labkit.graph.shapes import pinned
from labkit.rules.registry import explain
from labkit.shapes import Profile, ProfileSpec, within

if TYPE_CHECKING:
    from labkit.check.torch_model import TorchModel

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
    reference: Reference | None = None
    no_reference: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def profile(self) -> Profile:
        """The range of each dynamic input. Without --shapes it is the one shape that was fed."""
        return {
            name: self.asked.get(name) or (self.feeds[name].shape,) * 3
            for name, shape in declared_shapes(self.model.graph).items()
            if shape is None or -1 in shape
        }

    def describe_inputs(self) -> list[dict[str, Any]]:
        ranges = {name: spell_range(three) for name, three in self.profile.items()}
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


def open_model(
    model: Any, inputs: Any, shapes: str | ProfileSpec | None, workdir: Workdir
) -> ModelUnderTest:
    if isinstance(model, str | os.PathLike) and not _names_a_function(model):
        given = None if inputs is None else read_inputs(inputs)
        tested = _open_file(Path(model).expanduser(), os.fspath(model), workdir)
        declared = fed_inputs(tested.model.graph)
        tested.asked = _read_ranges(shapes, declared)
        if given is None:
            _generate(tested)
            return tested
        tested.feeds = conform(given, declared, tested.notes)
    else:
        tested = _open_torch(model, inputs, shapes, workdir)
    tested.files += [Path(inputs)] if isinstance(inputs, str | os.PathLike) else []
    _require_inside(tested.feeds, tested.asked)
    if fault := _find_reference(tested):
        raise UsageError(f"{tested.label} does not run on these inputs: {fault}")
    if unasked := {n: three for n, three in tested.profile.items() if n not in tested.asked}:
        tested.notes.append(f"Dynamic axes were fixed at the inputs' sizes: {spell(unasked)}.")
    return tested


def _names_a_function(model: str | os.PathLike[str]) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", model)
    return bool(named) and not os.path.lexists(model)


def _open_file(path: Path, label: str, workdir: Workdir) -> ModelUnderTest:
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
    return ModelUnderTest(label, files, model, workdir)


def _open_torch(
    model: Any, inputs: Any, shapes: str | ProfileSpec | None, workdir: Workdir
) -> ModelUnderTest:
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
    asked = _read_ranges(shapes, declared)
    if inputs is None:
        feeds = read_inputs(module.example)
        feeds |= {name: resized(feeds[name], three[1]) for name, three in asked.items()}
    else:
        feeds = conform(read_inputs(inputs), declared, notes)
    _require_inside(feeds, asked)
    module.answer(feeds)
    module.export(feeds, asked, path := workdir.folder / "export" / "exported.onnx")
    tested = _open_file(path, label, workdir)
    tested.torch, tested.feeds, tested.asked, tested.notes = module, feeds, asked, notes
    return tested


def _generate(tested: ModelUnderTest) -> None:
    """Try the default sizes until the model runs, and the spreads until it gives numbers."""
    declared = fed_inputs(tested.model.graph)
    known = {name: three[1] for name, three in tested.asked.items()}
    trials = [default_shapes(declared, known, *sizes) for sizes in DEFAULT_SIZES]
    faults = []
    for shapes in (s for index, s in enumerate(trials) if s not in trials[:index]):
        for spread in SPREADS:
            tested.feeds, tested.generated = generate_inputs(declared, shapes, spread), True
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
    model = tested.model
    shapes = {name: tested.feeds[name].shape for name in tested.profile}
    limits.require_tensors_fit(pinned(model, shapes) if shapes else model)
    tested.reference = tested.no_reference = None
    try:
        tested.reference = Reference.of(model, tested.feeds, tested.workdir)
    except CrashError as error:
        tested.no_reference = f"ONNX Runtime crashed: {error}"
    except RunError as error:
        cause = re.sub(
            r"^.*?: \d+ : \w+ : (Load model from \S+ failed:)?|/\S+:\d+ ", "", str(error)
        )
        if _BAD_DATA.search(cause) and _inputs_could_be_at_fault(tested, cause):
            return cause
        tested.no_reference = f"ONNX Runtime cannot run it: {cause}"
    if node := next(filter(_is_random, model.graph.all_nodes()), None):
        tested.reference, tested.no_reference = None, f"node {node.name!r} draws random numbers"
    return None


def _inputs_could_be_at_fault(tested: ModelUnderTest, cause: str) -> bool:
    """Not if they are floats of the only sizes allowed, or if the node is a known trap."""
    free = tested.profile or any(array.dtype.kind in "iu" for array in tested.feeds.values())
    nodes = tested.model.graph.all_nodes()
    return bool(free) and not any(
        f"'{node.name}'" in cause and explain("refusal", node) for node in nodes
    )


def _is_random(node: ir.Node) -> bool:
    return is_standard(node) and node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def _read_ranges(spec: str | ProfileSpec | None, declared: list[ir.Value]) -> Profile:
    asked = read_shapes(spec, [value.name or "" for value in declared]) if spec else {}
    for index in range(3):
        shapes = {name: three[index] for name, three in asked.items()}
        require_shapes(shapes, declared, "--shapes gives")
        size = 4 * sum(map(math.prod, shapes.values()))
        limits.require_size(size, limits.MOST_INPUT_BYTES, "inputs of these --shapes")
    return asked


def _require_inside(feeds: Feeds, asked: Profile) -> None:
    for name, three in asked.items():
        if not within(shape := feeds[name].shape, three):
            raise UsageError(
                f"the input {name!r} has the shape {shape}, which is outside --shapes "
                f"{spell({name: asked[name]})}"
            )
