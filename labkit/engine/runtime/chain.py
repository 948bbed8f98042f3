"""Engines and torch's operators on one stream. They hand each other addresses, and none waits."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from labkit.engine.runtime.binding import Tensors, TensorSpec, conform_all
from labkit.engine.runtime.call import Call, enqueue_for_outputs
from labkit.engine.runtime.cuda_graph import CudaGraph
from labkit.engine.runtime.runner import Runner


class Chain:
    """Parts in running order, which are used like one Runner. It gives all that they make."""

    record = None

    def __init__(self, parts: Sequence[Any], device: torch.device) -> None:
        self.parts, self.device = list(parts), device
        made = {name for part in parts for name in part.outputs}
        specs = (spec for part in reversed(parts) for spec in part.inputs.values())
        self.inputs: dict[str, TensorSpec] = {s.name: s for s in specs if s.name not in made}
        engines = (part for part in parts if isinstance(part, Runner))
        self.scratch_bytes = max((engine.scratch_bytes for engine in engines), default=0)

    def run(self, inputs: Mapping[str, Any], *, convert: bool = False) -> dict[str, torch.Tensor]:
        """Queue one run into new output tensors."""
        values = dict(conform_all(self.inputs, inputs, convert=convert))
        for part in self.parts:
            values |= part.run({name: values[name] for name in part.inputs}, convert=True)
        return self.pick_outputs(values)

    def prepare(
        self,
        inputs: Mapping[str, Any],
        *,
        convert: bool = False,
        profile: int | None = None,
        scratch: torch.Tensor | None = None,
    ) -> "ChainCall":
        """Bind to these tensors. It runs once, since that is how the parts learn their shapes."""
        bound = conform_all(self.inputs, inputs, convert=convert)
        return ChainCall(self, bound, {"profile": profile, "scratch": scratch})

    def pick_outputs(self, values: Tensors) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in values.items() if name not in self.inputs}


class ChainCall:
    """A chain bound to fixed inputs. `outputs` holds the latest run's, until the next."""

    def __init__(self, chain: Chain, inputs: Tensors, options: Mapping[str, Any]) -> None:
        self._chain, self.inputs, self._options = chain, MappingProxyType(inputs), options
        self.tensors = list(inputs.values())
        self.calls: dict[int, Call] = {}
        self.enqueue()

    def enqueue(self) -> None:
        """Queue one run on the current stream, and return without waiting for it."""
        values = dict(self.inputs)
        from_torch: dict[str, torch.Tensor] = {}
        for index, part in enumerate(self._chain.parts):
            given = {name: values[name] for name in part.inputs}
            if not isinstance(part, Runner):
                from_torch |= part.run(given, convert=True)
                values |= from_torch
                continue
            if index not in self.calls:
                self.calls[index] = part.prepare(given, **self._options)
            # torch allocates its own results, so the engine goes to them; they are not copied.
            elif moved := {name: x for name, x in given.items() if name in from_torch}:
                self.calls[index].rebind(moved)
            self.calls[index].enqueue()
            values |= self.calls[index].outputs
        self.outputs = self._chain.pick_outputs(values)

    def results(self) -> dict[str, torch.Tensor]:
        """Copies of the outputs as the last run left them."""
        return {name: tensor.clone() for name, tensor in self.outputs.items()}

    def capture(self) -> CudaGraph:
        """All the parts as one CUDA graph, on the same `inputs`. Read the graph's `outputs`."""
        # A later enqueue here would rebind under the graph.
        twin = ChainCall(self._chain, self.inputs, self._options)
        with torch.cuda.device(self._chain.device):
            return CudaGraph(partial(enqueue_for_outputs, twin))
