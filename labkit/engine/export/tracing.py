"""torch's older exporter, which records one run. It takes models that torch.export cannot."""

import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version
from torch.overrides import TorchFunctionMode

from labkit.engine.export.failures import ON_LOOPS, ON_VALUES, ValueRead
from labkit.engine.export.guards import Guards
from labkit.engine.export.tidying import tidy
from labkit.engine.export.trace_stand_ins import IN_A_TRACE
from labkit.engine.export.trace_values import Dependence, sources, traced
from labkit.graph.analysis import forget_first_turns

_READS = {
    *("__array__", "__bool__", "__complex__", "__contains__", "__dlpack__", "__float__"),
    *("__index__", "__int__", "allclose", "equal", "is_nonzero", "item", "numpy", "tolist"),
    "__format__",
}
_NEWEST_OPSET = 20
# These read a selection's size. The first only to skip a reshape if no box is proposed, and the
# others make no use of it when they are traced.
_WRITTEN_FOR_A_TRACE = {
    ("torchvision.models.detection._utils", "decode"),
    ("torchvision.ops.boxes", "batched_nms"),
    ("torchvision.ops.poolers", "_multiscale_roi_align"),
}


class _Watched(torch.nn.Module, TorchFunctionMode):
    """Whatever Python reads from a tensor becomes a constant of the trace, without an error."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.frozen: ValueRead | None = None
        self.numbers: set[int] | None = None
        """If Python read a size, the constants that went into what it read."""

    def forward(self, *tensors: torch.Tensor) -> Any:
        self.data = Dependence(map(traced, tensors))
        with self:
            result = self.model(*tensors)
        if self.frozen:  # Not sooner, where the model might catch it.
            raise self.frozen
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not torch.jit.is_tracing():
            return func(*args, **kwargs)
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # The trace would take .data for a constant.
        stand_in = None if "out" in kwargs else IN_A_TRACE.get(name)
        if stand_in and (result := stand_in(*args, **kwargs)) is not NotImplemented:
            return result
        tensors = list(filter(torch.is_tensor, (*args, *kwargs.values())))
        loops = name == "unbind" and args[1:] == (0,)  # As `for row in tensor` does.
        if name in _READS and any(self.data.varies(traced(x)) for x in tensors):
            self._read(name.strip("_"))
        elif name == "__len__" and self.data.length_varies(traced(args[0])):
            self._read("the size of a selection")
        elif name in _READS or name == "__len__":
            self.numbers = (self.numbers or set()) | set(_numbers_in(traced(tensors[0])))
        elif loops and self.data.length_varies(traced(args[0])):
            self._read("a loop over a selection", ON_LOOPS)
        elif name == "__setitem__" and any(self.data.varies(traced(x)) for x in tensors[1:]):
            self.data.overwritten(traced(args[0]))
        return func(*args, **kwargs)

    def _read(self, how: str, fix: str = ON_VALUES) -> None:
        """It does no harm where the exporter writes a node of its own for the whole call."""
        stack = list(traceback.walk_stack(sys._getframe()))[::-1]
        for frame, _ in stack:
            module = frame.f_globals.get("__name__")
            known = (module, frame.f_code.co_name) in _WRITTEN_FOR_A_TRACE
            if known or module == "torch.nn.modules.rnn" or has_symbolic(frame):
                return
        self.frozen = self.frozen or ValueRead(how, stack, fix)


def has_symbolic(frame: FrameType) -> bool:
    """Whether it is the call of an autograd.Function that says what its ONNX is.

    From torch 2.14, `apply` has no frame with a `cls`, and only the context tells.
    """
    contexts = (type(each) for each in frame.f_locals.values())
    owners = [frame.f_locals.get("cls"), *(vars(each).get("_forward_cls") for each in contexts)]
    return any(hasattr(owner, "symbolic") for owner in owners)


def export_by_tracing(
    export: Callable[..., Any],
    model: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    dynamic: Mapping[str, Mapping[int, str]],
    opset: int,
    scratch: Path,
) -> tuple[ir.Model, Guards]:
    """`export` is torch's, with the inputs and names given. Large weights stay in `scratch`."""
    watched, path, written = _Watched(model), scratch / "traced.onnx", min(opset, _NEWEST_OPSET)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # It warns of every size that Python looks at.
        export(watched, f=path, dynamic_axes=dict(dynamic), opset_version=written, dynamo=False)
    recorded = ir.load(path)
    if opset > written:
        convert_version(recorded, opset)
    for node in recorded.graph.all_nodes():  # Each wrapper around the model has added a level.
        inner = (value for value in node.outputs if not value.is_graph_output())
        owners: list[Any] = [node, *inner]
        for each in owners:
            each.name = re.sub(r"^(/model)+/", "", each.name or "")
    forget_first_turns(recorded)
    tidy(recorded, [value.name for value in (*recorded.graph.inputs, *recorded.graph.outputs)])
    if watched.numbers is None:
        return recorded, Guards()
    axes = {(name, i): inputs[name].shape[i] for name, each in dynamic.items() for i in each}
    return recorded, Guards.of_trace(axes, watched.numbers)


def _numbers_in(value: Any) -> Iterator[int]:
    for source in sources(value):
        number = source.toIValue() if source.node().kind() == "prim::Constant" else None
        if isinstance(number, torch.Tensor) and number.dim() == 0:
            number = number.tolist()
        if isinstance(number, int | float) and math.isfinite(number):
            yield int(number)
