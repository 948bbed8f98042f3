"""Running a known set of shapes, each as a CUDA graph of its own, in one scratch buffer."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from labkit.errors import UsageError
from labkit.runtime.binding import conform
from labkit.runtime.call import Call
from labkit.runtime.cuda_graph import CudaGraph
from labkit.runtime.runner import Runner
from labkit.shapes import Shape, require_names


@dataclass(frozen=True)
class Slot:
    runner: Runner
    call: Call
    graph: CudaGraph


class ShapeSet:
    """`labkit.ShapeSetRunner` chooses the slots, by timing them."""

    def __init__(self, slots: Sequence[Slot], scratch: torch.Tensor) -> None:
        self.shapes = [shapes_of(slot.call.inputs) for slot in slots]
        self.inputs, self.device, self._slots = list(self.shapes[0]), scratch.device, slots
        self._memory = [scratch, *(tensor for slot in slots for tensor in slot.call.tensors)]
        self._lock, self._stream = threading.Lock(), torch.cuda.current_stream(self.device)

    def run(self, inputs: Mapping[str, Any], *, convert: bool = False) -> dict[str, torch.Tensor]:
        """Queue a copy of the inputs and a replay of their shape's graph, into new outputs."""
        require_names(inputs, self.inputs)
        if (shapes := shapes_of(inputs)) not in self.shapes:
            raise UsageError(f"{shapes} is not in this runner's set: {self.shapes}")
        slot = self._slots[self.shapes.index(shapes)]
        given = {
            n: conform(spec, inputs[n], convert=convert) for n, spec in slot.runner.inputs.items()
        }
        with self._lock, torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise UsageError("run() replays a graph of its own, so it cannot be captured")
            if (stream := torch.cuda.current_stream()) != self._stream:
                stream.wait_stream(self._stream)  # All the shapes share their scratch memory.
                self._stream = stream
                for tensor in self._memory:
                    tensor.record_stream(stream)
            for name, tensor in given.items():
                slot.call.inputs[name].copy_(tensor)
            slot.graph.replay()
            return {name: tensor.clone() for name, tensor in slot.call.outputs.items()}


def shapes_of(inputs: Any) -> dict[str, Shape]:
    if not isinstance(inputs, Mapping) or not all(hasattr(x, "shape") for x in inputs.values()):
        raise UsageError("give tensors as a dict by name")
    return {name: tuple(tensor.shape) for name, tensor in inputs.items()}
