"""An ONNX graph on torch tensors, node by node, so that what is outside TensorRT stays on the GPU.

Sizes and the arithmetic on them stay on the host. A node that torch_ops.py lacks runs in ONNX
Runtime, which waits for its inputs and takes them through the host.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from labkit.base.comparing import to_numpy
from labkit.base.records.input_contract import InputContract
from labkit.engine.kernel.compile import KERNEL_FILE, already_built
from labkit.engine.kernel.on_torch import DTYPES, grid_sample_5d
from labkit.engine.runtime.binding import Tensors, TensorSpec
from labkit.engine.runtime.torch_ops import OPERATORS, SIZES
from labkit.errors import RunError
from labkit.graph.analysis import (
    DATA_SIZED,
    constant,
    declared_shape,
    fed_inputs,
    is_sequence,
    is_standard,
    marked,
    reads,
    values_of,
)
from labkit.graph.grid_sample import Sampling
from labkit.graph.model_file import as_file
from labkit.graph.onnx_runtime import open_on_gpu
from labkit.graph.partition import extracted
from labkit.graph.precision.casts import in_fp32

Function = Callable[..., Any]
StandIn = Callable[[ir.Node], Function | None]
_BRANCHES = (True, "then_branch"), (False, "else_branch")
Move = Callable[[str, torch.Tensor], torch.Tensor]
_OPSET = 13  # Before it, Softmax, Resize and others mean something else.
_FEW = 8  # So many whole numbers may be sizes.
_LACKING = (ir.DataType.STRING, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)


def function_for(node: ir.Node, opset: int) -> Function | None:
    """It takes the node's inputs. None if only ONNX Runtime has the node."""
    function = OPERATORS.get(node.op_type) if is_standard(node) and opset >= _OPSET else None
    if function is None or (node.outputs[1:] and node.op_type not in ("Split", "TopK")):
        return None
    attributes = {name: each.value for name, each in node.attributes.items()}
    attributes |= {name: list(x) for name, x in attributes.items() if isinstance(x, tuple)}
    if inspect.isfunction(function):
        try:
            inspect.signature(function).bind(*node.inputs, **attributes)
        except TypeError:
            return None
    return partial(function, **attributes)


def on_kernel(node: ir.Node) -> Function | None:
    """labkit's own kernel, for a GridSample on a volume, if it has been built for this GPU."""
    volume = node.inputs[0] if is_standard(node, "GridSample") else None
    if not (volume and volume.dtype and len(volume.shape or ()) == 5):
        return None
    how, library = Sampling.of(node), already_built(KERNEL_FILE)
    if how.mode == "cubic" or to_torch_dtype(volume.dtype) not in DTYPES or not library:
        return None
    settings: Any = {"padding_mode": how.padding, "align_corners": how.align_corners}
    return partial(grid_sample_5d, mode=how.mode, library=library, **settings)


class TorchGraph:
    """`stand_in` may give a node another function than `function_for` does."""

    def __init__(
        self,
        model: ir.Model,
        device: torch.device,
        stand_in: StandIn = on_kernel,
    ) -> None:
        graph, self.device = model.graph, device
        self.inputs = {v.name or "": spec_of(model, v, device) for v in fed_inputs(graph)}
        self.outputs = [value.name or "" for value in graph.outputs]
        nodes = _working(graph)
        values = {value for node in graph.all_nodes() for value in values_of(node)}
        values |= {value for each in model.graphs() for value in each.outputs}
        self.is_opaque = any(is_sequence(value) or value.dtype in _LACKING for value in values)
        """Whether it holds a type that torch lacks, and so runs in ONNX Runtime as a whole."""
        if self.is_opaque:
            self._steps, values = [_Step(model, list(graph), None, device.index)], set()
        else:
            self._steps = [_step_for(model, node, stand_in, device.index) for node in nodes]
        constants = {v.name or "": _tensor(x) for v in values if (x := constant(v)) is not None}
        self._moved = {name: tensor.to(device) for name, tensor in constants.items()}
        self._constants = self._moved | {n: x for n, x in constants.items() if _may_be_sizes(x)}
        self._memory = set(map(_memory, self._moved.values()))
        self._last_reader = {name: step for step in self._steps for name in step.reads}
        lacks_one = not all(step.function for step in self._steps)  # An If has none either.
        self.waits = lacks_one or bool(marked(graph, DATA_SIZED))
        """Whether a run is known to wait for the GPU, so that no CUDA graph can hold it."""

    @property
    def in_onnx_runtime(self) -> int:
        """How many steps have run there so far."""
        return sum("_session" in vars(step) for step in self._steps)

    def run(self, inputs: Mapping[str, Any], *, convert: bool = True) -> dict[str, torch.Tensor]:
        """The results are new tensors, even where a node only gives a view of its input."""
        found = {name: x for name, x in self.values(inputs) if name in self.outputs}
        found = {n: found[n] if n in found else self._moved[n] for n in self.outputs}
        held = self._memory | {_memory(x) for x in inputs.values() if torch.is_tensor(x)}
        for name, x in found.items():
            shared = _memory(x) in held or x._is_view()
            found[name] = x.to(self.device, copy=shared).contiguous()
        return found

    @torch.no_grad()
    def values(self, inputs: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """The inputs, and then each node's results. Only those still to be read are kept."""
        live = {
            name: torch.as_tensor(inputs[name]).to(self.device, spec.dtype)
            for name, spec in self.inputs.items()
        }
        yield from live.items()
        live |= self._constants
        for step in self._steps:
            made = step.run(live, self._on_device)
            yield from made.items()
            live |= made
            for name in step.reads:
                if self._last_reader[name] is step:
                    del live[name]

    def _on_device(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._moved[name] if name in self._moved else tensor.to(self.device)


class _Step:
    """One node with its `function`; or without one, any nodes in ONNX Runtime."""

    def __init__(
        self, model: ir.Model, nodes: list[ir.Node], function: Function | None, gpu: int | None
    ) -> None:
        self.function, self._model, self._gpu, node = function, model, gpu, nodes[0]
        self.branches: dict[bool, tuple[list[_Step], Sequence[ir.Value]]] = {}
        whole = len(nodes) > 1
        read = fed_inputs(model.graph) if whole else list(dict.fromkeys(reads(node)))
        self._given = [value for value in read if constant(value) is None]
        self._made = list(model.graph.outputs) if whole else [v for v in node.outputs if v.name]
        self._names = [value.name or "" if value else "" for value in node.inputs]
        self.reads = [value.name or "" for value in read]
        known = getattr(function, "func", None)
        parameters = list(inspect.signature(known).parameters) if inspect.isfunction(known) else []
        self._sizes = {slot for slot, name in enumerate(parameters) if name in SIZES}

    def run(self, live: Tensors, move: Move) -> Tensors:
        with suppress(NotImplementedError):
            return self.in_torch(live, move)
        return self._in_onnx_runtime(live, move)

    def in_torch(self, live: Tensors, move: Move) -> Tensors:
        if self.branches:
            steps, results = self.branches[bool(live[self._names[0]])]
            scope = dict(live)
            for step in steps:
                scope |= step.in_torch(scope, move)
            return self._named([scope[value.name or ""] for value in results])
        if self.function is None:
            raise NotImplementedError
        given: list[Any] = [live[name] if name else None for name in self._names]
        tensors = [i for i, x in enumerate(given) if x is not None and i not in self._sizes]
        for slot in tensors if any(given[slot].is_cuda for slot in tensors) else ():
            given[slot] = move(self._names[slot], given[slot])
        for slot in self._sizes.intersection(range(len(given))):
            given[slot] = None if given[slot] is None else given[slot].tolist()
        made = self.function(*given)
        return self._named([made] if torch.is_tensor(made) else made)

    def _named(self, results: Any) -> Tensors:
        if len(results) < len(self._made):
            node = self._made[0].producer()
            raise RunError(f"node {node and node.name!r} has more outputs than torch gave it")
        return {value.name or "": x for value, x in zip(self._made, results, strict=False)}

    def _in_onnx_runtime(self, live: Tensors, move: Move) -> Tensors:
        for value in self._given:
            value.dtype = from_torch_dtype(live[value.name or ""].dtype)
        arrays = {value.name: to_numpy(live[value.name or ""]) for value in self._given}
        wide = {n: a.astype(np.float32) if a.dtype == np.float16 else a for n, a in arrays.items()}
        results = map(torch.from_numpy, map(np.asarray, self._session.run(None, wide)))
        pairs = zip(self._made, results, strict=True)
        typed = (x.to(to_torch_dtype(value.dtype)) if value.dtype else x for value, x in pairs)
        return self._named([x if _may_be_sizes(x) else move("", x) for x in typed])

    @cached_property
    def _session(self) -> Any:
        alone = extracted(self._model, self._given, self._made)
        for value in (*alone.graph.inputs, *alone.graph.outputs):  # They may depend on the data.
            value.shape = None
        with as_file(in_fp32(alone)) as file:
            return open_on_gpu(file, self._gpu)


def _step_for(model: ir.Model, node: ir.Node, stand_in: StandIn, gpu: int | None) -> _Step:
    function = stand_in(node) or function_for(node, model.opset_imports.get("", 0))
    step = _Step(model, [node], function, gpu)
    for taken, name in _BRANCHES if is_standard(node, "If") else ():
        body = node.attributes[name].as_graph()
        inner = [_step_for(model, each, stand_in, gpu) for each in _working(body)]
        step.branches[taken] = inner, body.outputs
    return step


def _working(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if not is_standard(node, "Constant")]


def spec_of(model: ir.Model, value: ir.Value, device: torch.device) -> TensorSpec:
    assert value.dtype is not None
    name, dtype = value.name or "", to_torch_dtype(value.dtype)
    contract = InputContract.of_model(model, name)
    return TensorSpec(name, dtype, declared_shape(value) or (), device, contract=contract)


def _tensor(stored: ir.TensorProtocol) -> torch.Tensor:
    """By its bytes, since torch does not read NumPy's stand-ins for bf16 and FP8."""
    raw = np.array(stored.numpy(), order="C").reshape(-1).view(np.uint8)
    dtype = to_torch_dtype(stored.dtype)
    flat = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
    return flat.reshape(stored.shape.numpy())


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _may_be_sizes(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= _FEW
