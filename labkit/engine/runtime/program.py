"""A model as parts that run in order: engines, and whatever does what TensorRT cannot."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from labkit.base.records.bundle import GRAPH
from labkit.engine.runtime.chain import Chain
from labkit.engine.runtime.runner import Runner, cuda_device
from labkit.engine.runtime.shape_set import Memory, Replayer, Watch

MEMORY_MIB = 1024


class Program:
    """`static` are plans of a single engine, with one shape a profile. They take of the memory.

    Of an engine's results, only `outputs` and what later parts read are copied. None is all.
    `watch` is shown each part's results as they are queued.
    """

    def __init__(
        self,
        files: Sequence[Path],
        outputs: Sequence[str] | None = None,
        *,
        static: Sequence[Path] = (),
        device: torch.device | str | int = "cuda",
        memory_mib: float = MEMORY_MIB,
        runtime_cache: Path | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.device, self._watch, memory = cuda_device(device), watch, Memory(memory_mib * 2**20)
        open_plan = partial(Runner, device=self.device, runtime_cache=runtime_cache)
        self.opened = [open_plan(f) if f.suffix == ".plan" else self._outside(f) for f in files]
        faster = [open_plan(plan) for plan in static if memory.take(plan.stat().st_size)]
        outside = [part for part in self.opened if not isinstance(part, Runner)]
        joined: list[Any] = self.opened
        self._predicts = any(x.holds_sizes for part in joined[1:] for x in part.inputs.values())
        self._graph, self._in_torch = files[0].with_name(GRAPH), dict[int, Any]()
        if outside and not self._predicts and not any(part.waits for part in outside):
            joined = [Chain(self.opened, self.device)]  # One CUDA graph can hold them all.
        wanted = outputs and {*outputs, *(name for part in joined for name in part.inputs)}
        self.parts: list[Any] = [
            part if part in outside else Replayer(part, memory, wanted, faster, watch)
            for part in joined
        ]

    def values(
        self,
        inputs: Mapping[str, Any],
        between: Mapping[str, Any] = {},
        *,
        plain: bool = False,
        prepare: bool = False,
    ) -> dict[str, Any]:
        """The inputs and every part's results, which no later run overwrites.

        A part reads `between` in place of an earlier one's results. `plain` uses no CUDA graph,
        and `prepare` waits for one.
        """
        values = dict(inputs)
        for index, part in enumerate(self.parts):
            given = {name: between.get(name, values[name]) for name in part.inputs}
            if self._predicts and index and isinstance(part, Replayer):
                part = part if self.opened[index].takes(given) else self._past_its_range(index)
            if prepare and isinstance(part, Replayer):
                part.prepare(given)
            runner = part.runner if plain and isinstance(part, Replayer) else part
            results = runner.run(given, convert=True)
            if self._watch:
                self._watch(results)
            values.update(results)
        return values

    def _past_its_range(self, index: int) -> Any:
        """An engine's own nodes in torch, for a predicted size that it was not built for."""
        if index not in self._in_torch:
            self._in_torch[index] = self._outside(self._graph, self.opened[index])
        return self._in_torch[index]

    def _outside(self, onnx: Path, like: Runner | None = None) -> Any:
        from labkit.engine.runtime.torch_graph import TorchGraph  # An engine needs no ONNX library.
        from labkit.graph.model_file import load_model
        from labkit.graph.partition import between

        model = load_model(onnx)
        return TorchGraph(between(model, like.inputs, like.outputs) if like else model, self.device)
