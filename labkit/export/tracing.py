"""torch's older exporter, which records one run. It takes models that torch.export cannot."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version
from torch.overrides import TorchFunctionMode

from labkit.errors import ExportError

_READS = {"__bool__", "__float__", "__index__", "__int__", "is_nonzero", "item", "numpy", "tolist"}
_traced = torch._C._get_value_trace  # type: ignore[attr-defined]
_NEWEST_OPSET = 20
_SIZES_ONLY = {"aten::size", "aten::numel", "aten::dim"}


class _NoFrozenValues(TorchFunctionMode):
    """Whatever Python reads from a tensor becomes a constant of the trace, without an error."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = {_traced(tensor).unique() for tensor in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = getattr(func, "__name__", "") in _READS and torch.jit.is_tracing()
        if reads and _from_inputs(_traced(args[0]), self.inputs):
            raise ExportError(
                "forward reads a tensor's value in Python, which a trace would freeze"
            )
        return func(*args, **(kwargs or {}))


class _Watched(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, *tensors: torch.Tensor) -> Any:
        with _NoFrozenValues(tensors):
            return self.model(*tensors)


def export_by_tracing(
    model: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str],
    dynamic: Mapping[str, Mapping[int, str]],
    opset: int,
    scratch: Path,
) -> ir.Model:
    """`model` takes the tensors by position. Large weights stay in `scratch`."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # It warns of every size that Python looks at.
        torch.onnx.export(
            _Watched(model),
            tuple(tensor.detach().clone() for tensor in inputs.values()),
            path := scratch / "traced.onnx",
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=dict(dynamic),
            opset_version=min(opset, _NEWEST_OPSET),
            dynamo=False,
        )
    traced = ir.load(path)
    if opset > _NEWEST_OPSET:
        convert_version(traced, opset)
    for node in traced.graph.all_nodes():  # Each wrapper around the user's model has added a level.
        inner = (value for value in node.outputs if not value.is_graph_output())
        owners: list[Any] = [node, *inner]
        for each in owners:
            each.name = re.sub(r"^(/model)+/", "", each.name or "")
    return traced


def _from_inputs(value: Any, inputs: set[int]) -> bool:
    pending, visited = [value], set()
    while pending:
        if (value := pending.pop()).unique() in inputs:
            return True
        if value.unique() not in visited and value.node().kind() not in _SIZES_ONLY:
            visited.add(value.unique())
            pending += value.node().inputs()
    return False
