"""A hybrid that `build_hybrid` has made, loaded."""

import torch

from labkit.engine.hybrid import Hybrid, TorchPart
from labkit.engine.runtime.binding import Tensors
from labkit.engine.runtime.chain import Chain
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.engine.runtime.runner import Runner, cuda_device
from labkit.engine.runtime.torch_graph import TorchGraph, spec_of
from labkit.graph.analysis import constant, fed_inputs, reads
from labkit.graph.partition import extracted


class HybridRunner(Chain):
    """It is used like a Runner."""

    def __init__(self, hybrid: Hybrid, *, device: torch.device | str | int = "cuda") -> None:
        require_gpu("running a hybrid")
        device, model = cuda_device(device), hybrid.model

        def load(part: TorchPart) -> TorchGraph:
            given = [value for value in dict.fromkeys(reads(part.node)) if constant(value) is None]
            alone = extracted(model, given, part.node.outputs)
            return TorchGraph(alone, device, lambda _: part.function)

        parts = [
            load(part) if isinstance(part, TorchPart) else Runner(part, device=device)
            for part in hybrid.parts
        ]
        super().__init__(parts, device)
        self.inputs = {v.name or "": spec_of(model, v, device) for v in fed_inputs(model.graph)}
        self.output_names = [value.name or "" for value in model.graph.outputs]
        weights = [value for value in model.graph.outputs if constant(value) is not None]
        self._weights = TorchGraph(extracted(model, [], weights), device) if weights else None

    def pick_outputs(self, values: Tensors) -> dict[str, torch.Tensor]:
        """An output that is simply an input or a weight is copied, as an engine would copy it."""
        values = {**values, **self._weights.run({})} if self._weights else values
        return {n: values[n].clone() if n in self.inputs else values[n] for n in self.output_names}
