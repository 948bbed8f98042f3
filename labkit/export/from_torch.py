"""From a torch module to an ONNX file that is known to compute the same thing."""

import inspect
import logging
import operator
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch.utils import _pytree as pytree

from labkit.blocks import contiguous
from labkit.errors import ExportError, UsageError, summary
from labkit.export.onnx_runtime import run_onnx
from labkit.export.tracing import export_by_tracing
from labkit.export.translations import TRANSLATIONS
from labkit.files import StrPath, user_path
from labkit.numerics import Deviation, deviation, tolerance_for

# Before 2.7, as on JetPack 6, torch's newer exporter cannot work with a current onnxscript.
ONLY_TRACES = torch.__version__ < "2.7"
_MOST_INLINE_BYTES = 1536 << 20
# How torch speaks of a dynamic axis that the trace fixed. `values` is _ByName's parameter.
_FIXED = re.compile(
    r"static shape of (\d+) for dimension inputs\['values'\]\[(\d+)\]\.shape\[(\d+)"
)


@dataclass(frozen=True)
class Export:
    """An exported model. It can be passed wherever a path is expected."""

    path: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    check: dict[str, Deviation] | None
    """ONNX Runtime against torch for each output; None when the check was turned off."""
    thresholds: tuple[int, ...] = ()
    """Sizes of a dynamic axis at which forward may take a branch that the export does not hold."""
    traced: bool = False
    """Whether torch.export failed, and this is the older exporter's record of one run."""

    def __fspath__(self) -> str:
        return str(self.path)


class _ByName(torch.nn.Module):
    """Takes the exporter's positional tensors and hands them to the model by name."""

    def __init__(
        self, model: torch.nn.Module, names: Sequence[str], constants: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.names, self.constants = model, list(names), dict(constants)
        self.training = False
        parameters = inspect.signature(model.forward).parameters.values()
        self.positional = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_ONLY}

    def forward(self, *values: torch.Tensor) -> Any:
        named = {**dict(zip(self.names, values, strict=True)), **self.constants}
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
    path, constants = user_path(path), constants or {}
    _require_eval(model)
    _require_bindable(model, inputs, constants)
    axes = _dynamic_axes(inputs, dynamic or {})
    by_name = _ByName(model, list(inputs), constants)
    # Copies: the model may write to its inputs, and the exporter merges inputs that are one object.
    with torch.no_grad():
        result = by_name(*(tensor.detach().clone() for tensor in inputs.values()))
    expected = _name_outputs(result, outputs, inputs)

    with tempfile.TemporaryDirectory(prefix="labkit-") as traces, quiet_exporter():
        program, failed = None, f"torch could not export {type(model).__name__}:"
        try:
            if not ONLY_TRACES:
                program = _exported(
                    by_name, inputs, list(expected), axes if dynamic else None, opset
                )
        except Exception as error:
            cause = summary(error.__cause__ or error)
            if fixed := _FIXED.search(cause):
                cause = (
                    f"axis {fixed[3]} of {list(inputs)[int(fixed[2])]!r} was fixed at {fixed[1]} "
                    "by forward or by an operator in it. Give that axis one size, or look for an "
                    "int() or a number that stands for it."
                )
            if fixed or not trace:
                raise ExportError(f"{failed} {cause}") from error
            failed += f" {cause} Tracing failed too:"
        if program:
            graph = program.model
        else:
            try:
                graph = export_by_tracing(
                    by_name, inputs, list(expected), dynamic or {}, opset, Path(traces)
                )
            except Exception as error:
                advice = " (before 2.7, torch can only trace; try a newer one)" * ONLY_TRACES
                raise ExportError(f"{failed} {summary(error)}{advice}") from error
            onnxscript.optimizer.optimize_ir(graph)  # As the other route does.
        _require_as_asked(graph, inputs, dynamic or {}, opset)

        _order_weights(graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
            weights = (value.const_value for value in graph.graph.initializers.values())
            large = sum(tensor.nbytes for tensor in weights if tensor) > _MOST_INLINE_BYTES
            data = f"{path.name}.data" if external_weights or large else None
            ir.save(graph, draft := Path(scratch) / path.name, "protobuf", external_data=data)
            found = _check(draft, inputs, expected, _precision(model, inputs)) if check else None
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file == draft):
                file.replace(path.with_name(file.name))
    thresholds = _thresholds(program) if program else ()
    return Export(path, tuple(inputs), tuple(expected), found, thresholds, traced=not program)


def _exported(
    model: _ByName, inputs: Mapping[str, torch.Tensor], outputs: list[str], axes: Any, opset: int
) -> Any:
    return torch.onnx.export(
        model,
        tuple(tensor.detach().clone() for tensor in inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=axes and (axes,),
        opset_version=opset,
        custom_translation_table=TRANSLATIONS,
        dynamo=True,
        verbose=False,
    )


def _order_weights(model: ir.Model) -> None:
    """A linear layer's weights come as a transposed view, which NumPy is slow to write."""
    for value in model.graph.initializers.values():
        old = value.const_value
        if type(old) is ir.Tensor and not (view := old.numpy()).flags.c_contiguous:
            copied = partial(lambda array: ir.tensor(contiguous(array)), view)
            value.const_value = ir.LazyTensor(copied, old.dtype, old.shape, name=old.name)


def _thresholds(program: Any) -> tuple[int, ...]:
    """Just outside each bound that the trace assumed, and each number that a size was held to."""
    traced = program.exported_program
    bounds = [
        edge for r in traced.range_constraints.values() for edge in (r.lower - 1, r.upper + 1)
    ]
    tests = [node for node in traced.graph.nodes if node.target in (operator.eq, operator.ne)]
    numbers = [given for node in tests for given in node.args if isinstance(given, int)]
    return tuple(sorted({*numbers, *(int(edge) for edge in bounds if edge.is_Integer)}))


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


def _dynamic_axes(
    inputs: Mapping[str, torch.Tensor], dynamic: Mapping[str, Mapping[int, str]]
) -> tuple[dict[int, str] | None, ...]:
    for name, axes in dynamic.items():
        if name not in inputs:
            raise UsageError(f"dynamic names {name!r}, but the inputs are {list(inputs)}")
        if outside := [axis for axis in axes if not 0 <= axis < inputs[name].dim()]:
            raise UsageError(f"input {name!r} has {inputs[name].dim()} axes; no axis {outside[0]}")
    return tuple(dict(dynamic[name]) if name in dynamic else None for name in inputs)


def _name_outputs(
    result: Any, names: Sequence[str] | None, inputs: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    tensors = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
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
    return dict(zip(names, tensors, strict=True))


def _require_as_asked(
    model: ir.Model, inputs: Mapping[str, Any], dynamic: Mapping[str, Mapping[int, str]], opset: int
) -> None:
    """The exporter drops inputs, fixes axes and keeps its own opset, all without an error."""
    live = {v.name: v for v in model.graph.inputs if v.uses() or v.is_graph_output()}
    if lost := [name for name in inputs if name not in live]:
        raise ExportError(
            f"input {lost} was lost in export: no output depends on its values, so an engine "
            "would ignore it. Look for a cached or constant value standing in for it in forward."
        )
    for name, axes in dynamic.items():
        shape = live[name].shape
        if fixed := [axis for axis in axes if shape is not None and shape.is_static(axis)]:
            raise ExportError(
                f"axis {fixed[0]} of {name!r} was fixed in export. Give an example larger than 1 "
                "along it, and check that forward does not depend on its size."
            )
    if (written := model.opset_imports[""]) != opset:
        raise ExportError(f"torch could not write opset {opset} for this model, only {written}")


def _precision(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> str:
    """The coarsest arithmetic that torch used for the reference."""
    tensors = [*model.parameters(), *inputs.values()]
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.bfloat16 in dtypes:
        return "bf16"
    if torch.float16 in dtypes:
        return "fp16"
    return "tf32" if any(tensor.is_cuda for tensor in tensors) else "fp32"


def _check(
    path: Path, inputs: Mapping[str, Any], expected: Mapping[str, Any], precision: str
) -> dict[str, Deviation]:
    try:
        actual = run_onnx(path, inputs)
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime could not run the export: {summary(error)} "
            "(check=False exports without this check)"
        ) from error
    limit = tolerance_for(precision).nrmse
    found = {}
    for (name, want), got in zip(expected.items(), actual.values(), strict=True):
        found[name] = deviation(got, want, limit)
        if problem := found[name].problem:
            raise ExportError(f"the export does not match the model at {name!r}: {problem}")
    return found


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Hide the exporter's notes on its own internals; the checks here cover what matters."""
    with warnings.catch_warnings(), ExitStack() as undo:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", message=".*axis name.*")
        yield
