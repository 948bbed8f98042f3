"""Reading or exporting the model, finding its inputs, and computing the reference."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from labkit.base.comparing import to_numpy
from labkit.base.files import StrPath, user_path
from labkit.base.records.check import EIGHT_BITS
from labkit.base.records.stored import Row
from labkit.base.shapes import Profile, ProfileSpec, Shape, ShapeRange, within
from labkit.check.problem import limits
from labkit.check.problem.data.data_set import DataSet
from labkit.check.problem.data.sources import (
    NO_PICTURES,
    Named,
    only_pictures,
    preprocessor,
    read_samples,
)
from labkit.check.problem.definition import Problem, at_sizes, values_in
from labkit.check.problem.generated_inputs import (
    DEFAULT_SIZES,
    SPREADS,
    default_shapes,
    generate_inputs,
    generate_noise,
)
from labkit.check.problem.inputs import spell_declared
from labkit.check.problem.reference import Reference
from labkit.check.problem.sizes import axes_of, named_axes, read_ranges, spell
from labkit.check.problem.stream import DISTINCT, Stream, is_blank, varied
from labkit.check.problem.user_function import names_a_function
from labkit.check.problem.workdir import Feeds, Workdir
from labkit.errors import CrashError, ExportError, RewriteError, RunError, UsageError, summary
from labkit.graph.analysis import OUTSIDE, fed_inputs, flatten, is_standard
from labkit.graph.model_file import load_model, weight_files
from labkit.graph.noise import is_random, noise_as_inputs
from labkit.graph.quantize import OPSET, prepare, require_quantizable
from labkit.graph.recipe import Rewrite
from labkit.graph.rewriting import with_rewrites
from labkit.graph.rules.plugins import PLUGIN_OPERATOR
from labkit.graph.rules.registry import explain

if TYPE_CHECKING:
    from labkit.check.problem.torch_model import TorchModel

_SLOW_SECONDS = 0.05
_MODELS = "Give an ONNX file, or module:function for a torch model."
# How ONNX Runtime speaks of a node that it has and could not run, unlike one that it lacks.
_BAD_DATA = re.compile(r"Non-zero status code returned while running|ShapeInferenceError")
_ONNX_RUNTIMES_PREAMBLE = re.compile(r"^.*?: \d+ : \w+ : (Load model from \S+ failed:)?|/\S+:\d+ ")


def open_model(
    model: Any,
    inputs: Any,
    shapes: str | ProfileSpec | None,
    workdir: Workdir,
    preprocess: Any = None,
    precision: str = "fp32",
    like: Row | None = None,
) -> Problem:
    """`like` is how an earlier bundle is called. A torch model's tensors keep its names."""
    if preprocess and (inputs is None or not isinstance(model, str | os.PathLike)):
        raise UsageError(NO_PICTURES)
    reading = _Reading(workdir, preprocess, halves=precision in EIGHT_BITS)
    if is_file(model):
        problem = open_file(model, workdir)
        declared = fed_inputs(problem.model.graph)
        asked, values = read_ranges(shapes, declared, axes_of(declared), {})
        if inputs is None and precision in EIGHT_BITS:
            raise UsageError(f"{precision} is calibrated and judged on real inputs. Pass --inputs.")
        if inputs is None:
            return _with_generated_inputs(replace(problem, asked=asked, asked_values=values))
        samples = read_samples(inputs, [value.name or "" for value in declared], reading.notes)
        feeds = reading.read(samples, declared, asked, {}, problem.model)
        problem = replace(problem, feeds=feeds, asked=asked, asked_values=values)
    else:
        problem = _open_torch(model, inputs, shapes, reading, like, precision)
    notes = reading.notes + problem.notes
    if precision in EIGHT_BITS:
        require_quantizable(problem.model, precision, None)
        if prepare(problem.model, OPSET):
            notes.append(f"The graph was converted to opset {OPSET}, for {precision}.")
    _require_inside(problem.feeds, problem.asked, problem.asked_values)
    try:
        problem = _with_reference(problem)
        if problem.stream:
            problem = _with_lifelike_state(problem, problem.stream, reading.data)
    except _BadInputs as fault:
        raise UsageError(f"{problem.label} does not run on these inputs: {fault}") from None
    if unasked := {n: three for n, three in problem.profile.items() if n not in problem.asked}:
        notes.append(f"Dynamic axes were fixed at the inputs' sizes: {spell(unasked)}.")
    files = [user_path(inputs)] if isinstance(inputs, str | os.PathLike) else []
    return replace(problem, data=reading.data, notes=notes, files=problem.files + files)


class _BadInputs(Exception):
    """ONNX Runtime has the graph's operators, and cannot run them on these inputs."""


@dataclass
class _Reading:
    workdir: Workdir
    preprocess: Any
    halves: bool
    notes: list[str] = field(default_factory=list)
    data: DataSet | None = None

    def read(
        self,
        samples: Iterable[Named],
        declared: list[ir.Value],
        asked: Profile,
        sizes: dict[str, Shape],
        model: ir.Model | None,
    ) -> Feeds:
        """Returns the first. Where the shapes vary, `asked` gets a range that holds them all."""
        sizes = sizes | {name: three[1] for name, three in asked.items()}
        pictures = partial(preprocessor, self.preprocess, declared, sizes, model)
        self.data = data = DataSet(self.workdir.new_folder())
        if self.preprocess:
            samples = only_pictures(samples)
        data.fill(samples, declared, asked, self.notes, pictures)
        if self.halves:
            data.add_halves(declared, asked)
        for name, three in asked.items():
            for shape, sample in data.shapes[name].items():
                where = f" in {sample}" if len(data) > 1 else ""
                _require_within(name, "shape", shape, three, where)
        if found := {name: three for name, three in data.ranges().items() if name not in asked}:
            self.notes.append(f"The samples' shapes vary, so the range is {spell(found)}.")
            asked |= found
        return data.read(0)


def is_file(model: Any) -> bool:
    named = names_a_function(model) and not os.path.lexists(model)
    return isinstance(model, str | os.PathLike) and not named


def open_file(file: StrPath, workdir: Workdir, label: str = "") -> Problem:
    path, label = user_path(file), label or os.fspath(file)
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
    for node in model.graph:  # If it is a bundle's graph, this TensorRT may take more of it.
        node.metadata_props.pop(OUTSIDE, None)
        if is_standard(node, "TopK"):  # Unsorted, each runtime would give an order of its own.
            node.attributes.pop("sorted", None)
    return Problem(label, files, model, workdir, as_read=model)


def _name_the_function(path: Path, label: str) -> str:
    found = re.findall(rb"^def ([A-Za-z]\w*)\(\)", path.read_bytes(), re.MULTILINE)
    names = [name.decode() for name in found if name != b"main"] or ["FUNCTION"]
    return (
        f"{label} is Python. Name the function in it that returns the model and its example "
        f"inputs: {' or '.join(f'{label}:{name}' for name in names[:3])}"
    )


def _open_torch(
    model: Any,
    inputs: Any,
    shapes: str | ProfileSpec | None,
    reading: _Reading,
    like: Row | None,
    precision: str,
) -> Problem:
    # Here, because a check of an ONNX file need not wait for torch to load.
    from labkit.check.problem.torch_model import TorchModel
    from labkit.check.problem.torch_source import from_samples, is_example, load_torch_model

    samples = None
    if isinstance(model, str):
        label, module = model, load_torch_model(model)
    elif not hasattr(model, "named_modules"):
        raise UsageError(
            f"give an ONNX file, 'module:function' or a torch module, not {type(model)}"
        )
    elif inputs is None:
        raise UsageError("a torch module needs example inputs")
    elif is_example(model, inputs):
        label, module, inputs = type(model).__name__, TorchModel(model, inputs), None
    else:
        label, first = type(model).__name__, read_samples(inputs, (), reading.notes)
        module, samples = from_samples(model, first)
    exported = partial(_exported, label=label, reading=reading, like=like)
    if inputs is None and getattr(module.model, "can_generate", bool)():
        from labkit.check.problem.decoder import as_decoder

        try:
            if decoder := as_decoder(module, shapes, precision not in ("fp32", "bf16")):
                problem = exported(decoder.step, None, decoder.samples, decoder.profile)
                return replace(problem, decoder=decoder, prepared=decoder.prepared)
        except ExportError as error:
            reading.data, reading.notes[:] = None, [f"The bundle has no `generate`: {error}"]
    return exported(module, inputs, samples, shapes)


def _exported(
    module: "TorchModel",
    inputs: Any,
    samples: Iterable[Named] | None,
    shapes: str | ProfileSpec | None,
    *,
    label: str,
    reading: _Reading,
    like: Row | None,
) -> Problem:
    from labkit.check.problem.torch_source import all_alike

    workdir = reading.workdir
    if like:
        module.name_as(like)
    declared, notes = module.declared_inputs(), []
    if any(part.training for part in module.modules()):
        notes.append("The model was in training mode, and was checked in eval mode.")
    feeds = {name: to_numpy(tensor) for name, tensor in module.example.items()}
    sizes = {name: array.shape for name, array in feeds.items()}
    asked, values = read_ranges(shapes, declared, module.axes, sizes)
    if inputs is None and samples is None:
        _require_something_in(feeds, {})
        best = {name: three[1] for name, three in (asked | values).items()}
        feeds = at_sizes(feeds, best, values)
        samples = iter([("the example", feeds)]) if reading.halves else None
    if samples or inputs is not None:
        samples = samples or read_samples(inputs, list(feeds), reading.notes)
        feeds = reading.read(all_alike(module, samples), declared, asked, sizes, None)
    _require_inside(feeds, asked, values)
    _require_something_in(feeds, {})
    module.watch.patience = _SLOW_SECONDS if workdir.has_gpu else None
    module.answer(feeds)
    data, calls = reading.data, []
    if module.watch.problem:
        calls = list(map(data.read, range(len(data))[:DISTINCT])) if data else []
        calls = calls if len(calls) > 1 else varied(feeds)
        module.carry(calls)
    feeds = feeds | module.first_state
    path = workdir.folder / "export" / "exported.onnx"
    with workdir.warming_up():
        if workdir.has_gpu:
            module.copy_to_gpu(feeds)
        module.export(feeds, asked, path, named_axes(shapes, feeds))
    notes += module.advice(asked)
    problem = open_file(path, workdir, label)
    feeds = {name: feeds[name] for name in module.example}
    if module.carried:
        # An input that begins blank and is written to is the caller's state, as a cache is.
        fed = [n for n in module.written if is_blank(feeds[n]) and not (data or n in asked)]
        links = module.state | {name: module.written[name] for name in fed}
        stream = Stream(links, {name: feeds[name] for name in links}, calls, module.carried.calls)
        problem = replace(problem, stream=stream if links else None)
    return replace(
        problem, torch=module, feeds=feeds, asked=asked, asked_values=values, notes=notes
    )


def _with_lifelike_state(problem: Problem, stream: Stream, data: DataSet | None) -> Problem:
    """The first state is often zeros, on which nothing could be judged."""
    if problem.reference is None:
        return problem
    noise = {name: problem.feeds[name] for name in problem.noise}
    stream = replace(stream, calls=[call | noise for call in stream.calls])
    stream = stream.followed(problem.model, problem.workdir, sized=problem.data_sized)
    for index in range(len(data) if data else 0):
        assert data is not None
        data.write(index, "inputs", data.read(index) | stream.states[index % len(stream.states)])
    return _with_reference(replace(problem, stream=stream, feeds=problem.feeds | stream.states[0]))


def _with_generated_inputs(bare: Problem) -> Problem:
    """Try the default sizes until the model runs, and the spreads until it gives numbers."""
    declared = fed_inputs(bare.model.graph)
    known = {name: three[1] for name, three in bare.asked.items()}
    values = {name: three[1] for name, three in bare.asked_values.items()}
    trials = [default_shapes(declared, known, *sizes) for sizes in DEFAULT_SIZES]
    faults = []
    for shapes in (s for index, s in enumerate(trials) if s not in trials[:index]):
        try:
            for spread in SPREADS:
                feeds = at_sizes(generate_inputs(declared, shapes, spread), values, values)
                problem = _with_reference(replace(bare, feeds=feeds, generated=True))
                if not (problem.reference and problem.reference.with_nan):
                    break
        except _BadInputs as fault:
            faults.append(fault)
            continue
        if chosen := {n: r for n, r in problem.profile.items() if n not in problem.asked}:
            note = f"No shapes were given, so the default is {spell(chosen)}."
            return replace(problem, notes=[note])
        return problem
    takes = "; ".join(f"{value.name} {spell_declared(value)}" for value in declared)
    raise UsageError(
        f"{bare.label} does not run on generated inputs. Pass --inputs, or --shapes if only "
        f"the sizes are wrong. It takes {takes}. The cause: {faults[0]}"
    )


def _with_reference(problem: Problem) -> Problem:
    """With its random nodes as inputs, and with its right answer or the reason that it has none."""
    _require_something_in(problem.feeds, {})
    model = problem.as_read
    if PLUGIN_OPERATOR.nodes_in(model):
        with suppress(RewriteError):  # Then it has no reference, and TensorRT may still take it.
            model = with_rewrites(model, [Rewrite(PLUGIN_OPERATOR.code)])
    model = model.clone()
    largest = {name: three[2] for name, three in problem.profile.items()}
    values = {name: three[2] for name, three in problem.asked_values.items()}
    limits.require_tensors_fit(model, largest, values)
    feeds, noise = dict(problem.feeds), {}
    for seed, (name, (kind, count)) in enumerate(noise_as_inputs(model, largest, values).items()):
        feeds[name], noise[name] = generate_noise(kind, count, seed), kind
    problem = replace(problem, model=model, feeds=feeds, noise=noise)
    problem = replace(problem, by_data=problem.find_data_sized(model))
    if node := next(filter(is_random, model.graph.all_nodes()), None):
        return replace(problem, no_reference=f"node {node.name!r} draws random numbers")
    try:
        reference = Reference.of(model, feeds, problem.workdir)
    except CrashError as error:
        return replace(problem, no_reference=f"ONNX Runtime crashed: {error}")
    except RunError as error:
        cause = _ONNX_RUNTIMES_PREAMBLE.sub("", str(error))
        if blames_inputs(error) and _inputs_could_be_at_fault(problem, cause):
            raise _BadInputs(cause) from error
        return replace(problem, no_reference=f"ONNX Runtime cannot run it: {cause}")
    _require_something_in(feeds, reference.outputs)
    return replace(problem, reference=reference)


def blames_inputs(error: Exception) -> bool:
    return bool(_BAD_DATA.search(str(error)))


def _inputs_could_be_at_fault(problem: Problem, cause: str) -> bool:
    """Not if they are floats of the only sizes allowed, or if the node is a known trap."""
    free = problem.profile or any(array.dtype.kind in "iu" for array in problem.feeds.values())
    nodes = problem.model.graph.all_nodes()
    return bool(free) and not any(
        f"'{node.name}'" in cause and explain("refusal", node) for node in nodes
    )


def _require_inside(feeds: Feeds, asked: Profile, values: Profile) -> None:
    for name, three in (asked | values).items():
        what, own = (
            ("values", values_in(feeds[name])) if name in values else ("shape", feeds[name].shape)
        )
        _require_within(name, what, own, three)


def _require_within(name: str, what: str, own: Shape, three: ShapeRange, where: str = "") -> None:
    if not within(own, three):
        raise UsageError(
            f"the input {name!r} has the {what} {own}{where}, which is outside --shapes "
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
