"""Running a hybrid on one stream. The parts hand each other addresses, and none waits."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from labkit.engine.hybrid import Hybrid, TorchPart
from labkit.engine.store import Engine
from labkit.errors import RunError
from labkit.graph.analysis import constant, declared_shape, fed_inputs
from labkit.records.input_contract import InputContract
from labkit.runtime.binding import Tensors, TensorSpec, conform_all
from labkit.runtime.call import Call, enqueue_for_outputs
from labkit.runtime.cuda_graph import CudaGraph, require_gpu
from labkit.runtime.runner import Runner, cuda_device


class HybridRunner:
    """A loaded hybrid, used like a Runner."""

    def __init__(self, hybrid: Hybrid, *, device: torch.device | str | int = "cuda") -> None:
        require_gpu("running a hybrid")
        self.device, graph = cuda_device(device), hybrid.model.graph
        self.parts = [
            Runner(part, device=self.device) if isinstance(part, Engine) else part
            for part in hybrid.parts
        ]
        specs = [self._spec(hybrid.model, value) for value in fed_inputs(graph)]
        self.inputs = {spec.name: spec for spec in specs}
        self.output_names = [value.name or "" for value in graph.outputs]
        read = [v for p in hybrid.parts if isinstance(p, TorchPart) for v in p.inputs if v]
        self.constants = {
            value.name or "": _to_torch(tensor).to(self.device)
            for value in (*read, *graph.outputs)
            if (tensor := constant(value)) is not None
        }

    def run(self, inputs: Mapping[str, Any], *, convert: bool = False) -> dict[str, torch.Tensor]:
        """Queue one run into new output tensors."""
        values = {**self.constants, **conform_all(self.inputs, inputs, convert=convert)}
        for part in self.parts:
            if isinstance(part, Runner):
                values |= part.run({name: values[name] for name in part.inputs})
            else:
                values |= _run_in_torch(part, values)
        return self.pick_outputs(values)

    def prepare(self, inputs: Mapping[str, Any], *, convert: bool = False) -> "HybridCall":
        """Bind to these tensors. It runs once, since that is how the parts learn their shapes."""
        return HybridCall(self, conform_all(self.inputs, inputs, convert=convert))

    def pick_outputs(self, values: Tensors) -> dict[str, torch.Tensor]:
        """An output that is simply an input or a weight is copied, as an engine would copy it."""
        given = {*self.inputs, *self.constants}
        return {n: values[n].clone() if n in given else values[n] for n in self.output_names}

    def _spec(self, model: ir.Model, value: ir.Value) -> TensorSpec:
        assert value.dtype is not None
        name, dtype = value.name or "", to_torch_dtype(value.dtype)
        contract = InputContract.of_model(model, name)
        return TensorSpec(name, dtype, declared_shape(value) or (), self.device, contract=contract)


class HybridCall:
    """A hybrid bound to fixed inputs. `outputs` holds the latest run's, until the next."""

    def __init__(self, runner: HybridRunner, inputs: Tensors) -> None:
        self._runner, self.inputs = runner, MappingProxyType(inputs)
        self.calls: dict[int, Call] = {}
        self.enqueue()

    def enqueue(self) -> None:
        """Queue one run on the current stream, and return without waiting for it."""
        values = {**self._runner.constants, **self.inputs}
        from_torch: dict[str, torch.Tensor] = {}
        for index, part in enumerate(self._runner.parts):
            if isinstance(part, TorchPart):
                from_torch |= _run_in_torch(part, values)
                values |= from_torch
                continue
            if index not in self.calls:
                self.calls[index] = part.prepare({name: values[name] for name in part.inputs})
            # torch allocates its own results, so the engine goes to them; they are not copied.
            elif moved := {name: from_torch[name] for name in part.inputs if name in from_torch}:
                self.calls[index].rebind(moved)
            self.calls[index].enqueue()
            values |= self.calls[index].outputs
        self.outputs = self._runner.pick_outputs(values)

    def results(self) -> dict[str, torch.Tensor]:
        """Copies of the outputs as the last run left them."""
        return {name: tensor.clone() for name, tensor in self.outputs.items()}

    def capture(self) -> CudaGraph:
        """All the parts as one CUDA graph, on the same `inputs`. Read the graph's `outputs`."""
        twin = HybridCall(self._runner, self.inputs)  # A later enqueue here would rebind under it.
        with torch.cuda.device(self._runner.device):
            return CudaGraph(lambda: enqueue_for_outputs(twin))


def _to_torch(tensor: ir.TensorProtocol) -> torch.Tensor:
    if tensor.dtype == ir.DataType.BFLOAT16:  # torch does not read NumPy's stand-in for it.
        return torch.tensor(tensor.numpy().astype("float32")).bfloat16()
    return torch.tensor(tensor.numpy())


def _run_in_torch(part: TorchPart, values: Tensors) -> dict[str, torch.Tensor]:
    node = part.node
    with torch.no_grad():
        results = part.function(*(values[v.name or ""] if v else None for v in part.inputs))
    results = (results,) if isinstance(results, torch.Tensor) else tuple(results)
    if len(results) < len(node.outputs):
        raise RunError(
            f"node {node.name!r} has {len(node.outputs)} outputs; torch gave {len(results)}"
        )
    return {
        v.name or "": result.contiguous() for v, result in zip(node.outputs, results, strict=False)
    }
