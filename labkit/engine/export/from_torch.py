"""From a torch module to an ONNX file that computes the same."""

import gc
import importlib
import inspect
import logging
import math
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import INT64
from onnxscript import opset18 as op
from torch.utils import _pytree as pytree

from labkit.base.blocks import contiguous
from labkit.base.comparing import Deviation, deviation, tolerance_for
from labkit.base.files import StrPath, scratch_folder, user_path
from labkit.base.shapes import spell_shape
from labkit.engine.export import blind_queries
from labkit.engine.export.encoders import zeros_for_padding
from labkit.engine.export.failures import (
    FIXED,
    ValueRead,
    explained,
    output_kept,
    record_helpers_lines,
)
from labkit.engine.export.guards import Guards, fixes_an_axis, sources_so_far
from labkit.engine.export.stand_ins import StandIns
from labkit.engine.export.state import STATELESS, Snapshot, Tensors, Watch, precision_of
from labkit.engine.export.tidying import tidy
from labkit.engine.export.tracing import export_by_tracing, has_symbolic
from labkit.errors import ExportError, UsageError, summary
from labkit.graph.onnx_runtime import is_rough, run_onnx

# Before 2.7, as on JetPack 6, torch's newer exporter cannot work with a current onnxscript.
ONLY_TRACES = torch.__version__ < "2.7"
_MOST_INLINE_BYTES = 1536 << 20
# How far a dynamic axis is searched for a branch, and the values of inputs that it is tried with.
_LONGEST, _MOST_VALUES, _MOST_GROWTH = 1 << 16, 1 << 22, 16
Dynamic = Mapping[str, Mapping[int, str]]


def _antialiased(mode: str) -> Callable[..., Any]:
    """torch's exporter drops `scale_factor`, which moves every pixel unless the size is whole."""

    def resize(
        x: Any,
        size: INT64,
        align_corners: bool,
        scale_h: float | None = None,
        scale_w: float | None = None,
    ) -> Any:
        scales: Any = None
        sizes: Any = None
        if scale_h and scale_w and not align_corners:
            exact = np.array([1, 1, scale_h, scale_w])
            rounded = exact.astype(np.float32)  # Upwards, or a size could lose its last pixel.
            rounded = np.where(rounded < exact, np.nextafter(rounded, np.float32("inf")), rounded)
            scales = op.Constant(value_floats=rounded.tolist())
        else:
            last: Any = op.Cast(size, to=INT64.dtype)
            sizes = op.Concat(op.Shape(x, end=2), last, axis=0)
        return op.Resize(
            *(x, None, scales, sizes),
            mode=mode,
            antialias=1,
            exclude_outside=1,
            cubic_coeff_a=-0.5,
            coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
        )

    return resize


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten._upsample_bilinear2d_aa.default: _antialiased("linear"),
    torch.ops.aten._upsample_bicubic2d_aa.default: _antialiased("cubic"),
}


@dataclass(frozen=True)
class Export:
    """An exported model. It can be passed wherever a path is expected."""

    path: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    check: dict[str, Deviation] | None
    """ONNX Runtime against torch for each output; None when the check was turned off."""
    traced: bool = False
    """Whether torch.export failed, and this is the older exporter's record of one run."""

    def __fspath__(self) -> str:
        return str(self.path)


class ByName(torch.nn.Module):
    """Takes the exporter's positional tensors and hands them to the model by name."""

    def __init__(
        self, model: torch.nn.Module, names: Sequence[str], constants: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.names, self.constants = model, list(names), dict(constants)
        self.training = self.has_blind_queries = False
        self.note_sources: Callable[[Any], object] = len
        self.note_failure: Callable[[Exception], object] = repr
        """Functions, since the exporter undoes whatever forward writes to the module."""
        parameters = inspect.signature(model.forward).parameters.values()
        self.positional = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_ONLY}

    def forward(self, *values: torch.Tensor) -> Any:
        arguments = {**dict(zip(self.names, values, strict=True)), **self.constants}
        if torch.compiler.is_dynamo_compiling():
            return self.invoke(arguments)
        record_helpers_lines()
        filling = blind_queries.Filling(0) if self.has_blind_queries else nullcontext()
        try:
            with StandIns(), filling, zeros_for_padding(self):
                result = self.invoke(arguments)
        except Exception as error:
            self.note_failure(error)
            raise
        if not torch.jit.is_tracing():
            self.note_sources(sources_so_far(values))
        return result

    def invoke(self, arguments: Mapping[str, Any]) -> Any:
        named = dict(arguments)
        positional = [named.pop(name, default) for name, default in self.positional.items()]
        return self.model(*positional, **named)


def export_onnx(
    model: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    path: StrPath,
    *,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    opset: int = 20,
    external_weights: bool = False,
    check: bool = True,
    trace: bool = False,
) -> Export:
    """Export `model`, and replace `path` only once the result has passed every check.

    `inputs` are named after the parameters of `forward`; their order does not matter.
    `constants` are arguments to freeze on purpose. `dynamic` names the axes that may vary:
    `{"x": {0: "batch"}}`. Weights go to `<path>.data` on request, and when they near 2 GB.
    With `trace`, a model that torch.export cannot take is traced. Test that on other inputs.
    Before torch 2.7, every model is.
    """
    path, constants, dynamic = user_path(path), constants or {}, dynamic or {}
    _require_eval(model)
    _require_bindable(model, inputs, constants)
    _require_axes(inputs, dynamic)
    by_name, names = ByName(model, list(inputs), constants), list[str]()

    def invoke(arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        result = by_name.invoke(arguments)
        tensors = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        names[:] = names or name_outputs(result, tensors, outputs, inputs)
        return tensors

    watch = Watch(model, lambda tensors: {**tensors, **constants}, invoke)
    expected = watch.call(inputs)
    _require_stateless(watch)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
        draft, found = Path(scratch) / path.name, None
        guards, traced = write_export(
            by_name, watch, inputs, names, dynamic, draft, opset, external_weights, trace
        )
        if check:
            found = _check(draft, model, inputs, expected)
            for where, other in _outside_guards(guards, inputs, dynamic):
                try:
                    expected = watch.call(other)
                except Exception:  # The guard says what the model needs.
                    continue
                _require_stateless(watch)
                _check(draft, model, other, expected, where)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file == draft):
            file.replace(path.with_name(file.name))
    return Export(path, tuple(inputs), tuple(names), found, traced)


def write_export(
    model: ByName,
    watch: Watch,
    inputs: Tensors,
    outputs: list[str],
    dynamic: Dynamic,
    path: Path,
    opset: int = 20,
    external_weights: bool = True,
    trace: bool = True,
    spare: Collection[str] = (),
) -> tuple[Guards, bool]:
    """The export's guards, and whether it is a trace. `watch` puts the model back as it was.

    The export need not read a `spare` input, if the model does not either.
    Weights in a file of their own are written and read back four times as fast as in protobuf.
    """
    # Copies, because the exporter merges inputs that are one object.
    copies = tuple(tensor.detach().clone() for tensor in inputs.values())
    export = partial(torch.onnx.export, args=copies, input_names=list(inputs), output_names=outputs)
    model.has_blind_queries = blind_queries.they_show(watch, inputs)
    program, failure, name = None, None, type(watch.model).__name__
    with watch.borrowed(), output_kept(name), quiet_exporter(), ExitStack() as held:
        if gc.isenabled():  # Going through torch's objects would take a sixth of the time.
            gc.disable()
            held.callback(gc.enable)
        held.enter_context(torch.no_grad())  # With gradients, attention's strides may not agree.
        if not dynamic:
            watch.fill(inputs)
        axes = tuple(dict(dynamic[each]) if each in dynamic else None for each in inputs)
        lines: dict[Any, str | None] = {}
        errors: list[Exception] = []
        model.note_sources, model.note_failure = lines.update, errors.append
        before = Snapshot({"self": model}, weights=False)
        try:
            if not ONLY_TRACES:
                _read_translations_once()
                program = export(
                    model,
                    dynamic_shapes=(axes,) if dynamic else None,
                    opset_version=opset,
                    custom_translation_table=TRANSLATIONS,
                    dynamo=True,
                    optimize=False,
                    verbose=False,
                )
                tidy(program.model, [*inputs, *outputs])  # type: ignore[union-attr]
        except Exception as error:
            program = None
            before.restore()
            traceback.print_exc()
            fixing = next((line for fact, line in lines.items() if fixes_an_axis(fact)), None)
            failure = explained(error, watch.model, list(inputs), fixing)
            if FIXED.search(str(error)) or not trace:
                raise failure from error
        frames = (frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__))
        if trace and any(map(has_symbolic, frames)):
            program = None  # torch has tried again, and imitated what the symbolic says exactly.
        if program:
            graph = program.model
            guards = Guards.of_program(program.exported_program, inputs, lines)
        else:
            try:
                kept = held.enter_context(scratch_folder())
                graph, guards = export_by_tracing(export, model, inputs, dynamic, opset, kept)
            except Exception as error:
                traceback.print_exc()
                if failure is None or isinstance(error, ValueRead):
                    failure = explained(error, watch.model, list(inputs))
                raise failure from error
        lost = [v.name or "" for v in graph.graph.inputs if not (v.uses() or v.is_graph_output())]
        ignored = [each for each in lost if each in spare and _ignores(watch, inputs, each)]
        needed = {each: x for each, x in inputs.items() if each not in ignored}
        _require_as_asked(graph, needed, outputs, dynamic, opset)
        _save(graph, path, external_weights)
    return guards, not program


@cache
def _read_translations_once() -> None:
    """For each export, torch has onnxscript parse the source of its 500 translations anew."""
    with suppress(ImportError, AttributeError):
        apis = importlib.import_module("torch.onnx._internal._lazy_import").onnxscript_apis
        apis.get_torchlib_ops = cache(apis.get_torchlib_ops)


def _outside_guards(
    guards: Guards, inputs: Tensors, dynamic: Dynamic
) -> Iterator[tuple[str, Tensors]]:
    """The inputs, cropped or repeated to sizes at which the export assumed something false."""
    most = max(_MOST_VALUES, _MOST_GROWTH * sum(tensor.numel() for tensor in inputs.values()))
    ranges = {(n, i): range(1, max(_LONGEST, inputs[n].shape[i]) + 2) for n, i in guards.sizes}
    for broken in guards.broken(ranges, far=False):
        # Axes of one name go together.
        named = {
            dynamic[n][i]: size for (n, i), size in broken.items() if size != inputs[n].shape[i]
        }
        sizes = {(n, i): named[dynamic[n][i]] for n, i in broken if dynamic[n][i] in named}
        shapes = {
            name: [sizes.get((name, axis), own) for axis, own in enumerate(tensor.shape)]
            for name, tensor in inputs.items()
        }
        if sum(map(math.prod, shapes.values())) <= most:
            other = dict(inputs)
            for (name, axis), size in sizes.items():
                rows = torch.arange(size, device=other[name].device) % other[name].shape[axis]
                other[name] = other[name].index_select(axis, rows)
            spelled = ", ".join(f"{n}:{spell_shape(shape)}" for n, shape in shapes.items())
            yield f" for {spelled}, where it assumed another size", other


def _save(model: ir.Model, path: Path, external_weights: bool) -> None:
    """A linear layer's weights come as a transposed view, which NumPy is slow to write."""
    size = 0
    for value in model.graph.initializers.values():
        old = value.const_value
        size += old.nbytes if old else 0
        if type(old) is ir.Tensor and not (view := old.numpy()).flags.c_contiguous:
            copied = partial(lambda array: ir.tensor(contiguous(array)), view)
            value.const_value = ir.LazyTensor(copied, old.dtype, old.shape, name=old.name)
    data = f"{path.name}.data" if external_weights or size > _MOST_INLINE_BYTES else None
    ir.save(model, path, "protobuf", external_data=data)


def _ignores(watch: Watch, inputs: Tensors, name: str) -> bool:
    """Whether the result is the same with every value of that input changed."""
    x = inputs[name]
    other = -1 - x.abs() if x.is_floating_point() else (x == 0).to(x.dtype)
    with suppress(Exception):
        return all(map(torch.equal, watch.peek(inputs), watch.peek({**inputs, name: other})))
    return False


def _require_stateless(watch: Watch) -> None:
    if watch.problem:
        raise ExportError(f"{type(watch.model).__name__} has state. {watch.problem} {STATELESS}")


def _require_eval(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if module.training:
            where = f"submodule {name!r}" if name else type(model).__name__
            raise ExportError(
                f"{where} is in training mode, so dropout and batch statistics would be "
                "exported as they are in training. Call model.eval() first."
            )


def _require_bindable(
    model: torch.nn.Module, inputs: Mapping[str, Any], constants: Mapping[str, Any]
) -> None:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    listed = ", ".join(p.name for p in named) or "no names"
    takes = f"{type(model).__name__}.forward takes: {listed}"
    if not isinstance(inputs, Mapping) or not inputs:
        raise UsageError(f"give the inputs as a dict from name to tensor. {takes}")
    if both := inputs.keys() & constants.keys():
        raise UsageError(f"{sorted(both)} cannot be both an input and a constant")
    given = {*inputs, *constants}
    unknown = given - {p.name for p in named}
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise UsageError(f"unknown input {sorted(unknown)}. {takes}")
    if missing := [p.name for p in named if p.default is p.empty and p.name not in given]:
        raise UsageError(f"missing input {missing}. {takes}")
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            raise ExportError(
                f"input {name!r} is a {type(value).__name__}, which export would freeze into a "
                "constant. Pass a tensor, or put it in constants= if it never changes."
            )


def _require_axes(inputs: Tensors, dynamic: Dynamic) -> None:
    for name, axes in dynamic.items():
        if name not in inputs:
            raise UsageError(f"dynamic names {name!r}, but the inputs are {list(inputs)}")
        if outside := [axis for axis in axes if not 0 <= axis < inputs[name].dim()]:
            raise UsageError(f"input {name!r} has {inputs[name].dim()} axes; no axis {outside[0]}")


def name_outputs(result: Any, tensors: list[Any], names: Any, inputs: Tensors) -> list[str]:
    """`tensors` are the result's, and `names` the user's or None."""
    if not tensors or not all(isinstance(leaf, torch.Tensor) for leaf in tensors):
        raise ExportError("forward must return a tensor, or a tuple or dict of tensors")
    if names is None:
        if isinstance(result, Mapping) and all(map(torch.is_tensor, result.values())):
            names = [str(key) for key in result]
        else:
            stem = "output" if "y" in inputs else "y"
            names = [stem] if len(tensors) == 1 else [f"{stem}{i}" for i in range(len(tensors))]
    if isinstance(names, str) or len(names) != len(tensors):
        raise UsageError(f"outputs must be a list of {len(tensors)} name(s), got {names!r}")
    if len({*names, *inputs}) != len(names) + len(inputs):
        raise UsageError(f"names must be unique: inputs {list(inputs)}, outputs {list(names)}")
    return list(names)


def _require_as_asked(
    model: ir.Model, inputs: Tensors, outputs: list[str], dynamic: Dynamic, opset: int
) -> None:
    """The exporter drops inputs, fixes axes and keeps its own opset, all without an error."""
    live = {v.name: v for v in model.graph.inputs if v.uses() or v.is_graph_output()}
    if lost := [name for name in inputs if name not in live]:
        error = ExportError(
            f"input {lost} was lost in export: no output depends on its values, so an engine "
            "would ignore it. Look for a cached or constant value standing in for it in forward."
        )
        error.lost = tuple(lost)
        raise error
    if len(model.graph.outputs) != len(outputs):
        raise ExportError(
            f"forward returns {len(outputs)} tensor(s), and its export {len(model.graph.outputs)}. "
            "Look for a size or another Python number in the result, and return it as a tensor."
        )
    for name, axes in dynamic.items():
        shape = live[name].shape if name in live else None
        if fixed := [axis for axis in axes if shape is not None and shape.is_static(axis)]:
            raise ExportError(
                f"axis {fixed[0]} of {name!r} was fixed in export. Give an example larger than 1 "
                "along it, and check that forward does not depend on its size."
            )
    if (written := model.opset_imports[""]) != opset:
        raise ExportError(f"torch could not write opset {opset} for this model, only {written}")


def _check(
    path: Path, model: torch.nn.Module, inputs: Tensors, expected: list[Any], where: str = ""
) -> dict[str, Deviation]:
    try:
        actual = run_onnx(path, inputs)
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime could not run the export{where}: {summary(error)} "
            "(check=False exports without this check)"
        ) from error
    precision, found = precision_of(model, inputs.values()), {}
    if precision == "fp32" and is_rough(ir.load(path, "protobuf")):
        precision = "tf32"
    limit = tolerance_for(precision).nrmse
    if len(expected) != len(actual):
        raise ExportError(f"the export and the model differ in their number of outputs{where}")
    for (name, got), want in zip(actual.items(), expected, strict=True):
        found[name] = deviation(got, want, limit)
        if problem := found[name].problem:
            raise ExportError(f"the export does not match the model at {name!r}{where}: {problem}")
    return found


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Hide the exporter's notes on its own internals; the checks here cover what matters."""
    with warnings.catch_warnings(), ExitStack() as undo:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", message=".*(axis name|assigned during export)")
        yield
