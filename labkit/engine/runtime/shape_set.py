"""The cache of CUDA graphs: one for each shape, in one scratch buffer."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from labkit.base.comparing import faults, tolerance_for
from labkit.base.shapes import Shape, require_names
from labkit.engine.runtime.binding import conform_all
from labkit.engine.runtime.call import Call
from labkit.engine.runtime.chain import Chain, ChainCall
from labkit.engine.runtime.cuda_graph import EDITABLE, CudaGraph, FedGraph
from labkit.engine.runtime.runner import Runner
from labkit.errors import RunError, UsageError

_capturing, _shape = torch.cuda.is_current_stream_capturing, attrgetter("shape")
Watch = Callable[[Mapping[str, torch.Tensor]], None]
"""Queues some work on a run's outputs."""
# A capture takes as long as hundreds of calls, so a shape has to come this often first.
RECURS = 3
_MOST_COUNTED = 10_000
_CONTEXT_BYTES = 4 << 20  # An allowance for what TensorRT and the driver hold for one graph.


@dataclass(frozen=True)
class Slot:
    runner: Runner | Chain
    call: Call | ChainCall
    graph: CudaGraph

    @classmethod
    def capture(
        cls,
        runner: Runner | Chain,
        example: Mapping[str, Any],
        scratch: torch.Tensor | None,
        profile: int | None = None,
        watch: Watch | None = None,
    ) -> "Slot":
        """The call's outputs then hold those of the plain runs that come before a capture."""
        with torch.inference_mode(False):  # A run writes to them, in whichever mode it is called.
            given = conform_all(runner.inputs, example, convert=True)
            own = {name: tensor.clone() for name, tensor in given.items()}
            call = runner.prepare(own, profile=profile, scratch=scratch)
        return cls(runner, call, call.capture(then=watch))


class ShapeSet:
    """Subclasses choose the slots. Of the outputs it returns those `wanted`, or all."""

    def __init__(
        self, inputs: Sequence[str], scratch: torch.Tensor, wanted: Collection[str] | None = None
    ) -> None:
        self.inputs, self.device, self._wanted = list(inputs), scratch.device, wanted
        self.shapes: list[dict[str, Shape]] = []
        self._slots: dict[tuple[Shape, ...], tuple[Any, ...]] = {}
        self._memory, self._lock = [scratch], threading.RLock()
        self._stream, self._index = torch.cuda.current_stream(self.device), self.device.index
        self._handle: int | None = self._stream.cuda_stream
        self._current_handle = torch._C._cuda_getCurrentRawStream

    def add(self, slot: Slot) -> None:
        buffers = [slot.call.inputs[name] for name in self.inputs]
        outputs = [x for x in slot.graph.outputs.items() if x[0] in (self._wanted or x[:1])]
        fed = None
        # CUDA will not nest a graph that allocates or branches. Its inputs are copied beforehand.
        with torch.cuda.device(self.device), suppress(RunError):
            fed = FedGraph(slot.graph, buffers).replay if EDITABLE else None
        types = [x.dtype for x in buffers]
        self._slots[tuple(x.shape for x in buffers)] = slot, types, fed, outputs
        self.shapes.append(shapes_of(slot.call.inputs))
        self._memory += [*slot.call.tensors, *slot.graph.outputs.values()]
        self._handle = None

    def run(self, inputs: Mapping[str, Any], *, convert: bool = False) -> dict[str, torch.Tensor]:
        """Queue a copy of the inputs and a replay of their shape's graph, into new outputs."""
        try:
            given = [inputs[name] for name in self.inputs]
        except (LookupError, TypeError):
            given = []
        replayed = self.replay(given, convert) if given and len(given) == len(inputs) else None
        return self._run_other(inputs, convert) if replayed is None else replayed

    def replay(self, given: Sequence[Any], convert: bool) -> dict[str, torch.Tensor] | None:
        """`run` for tensors in the order of `inputs`; or None, if their shapes have no graph.

        The GPU idles until the replay, so all that comes before it is kept short.
        """
        try:
            slot, types, fed, outputs = self._slots[tuple(map(_shape, given))]
        except (KeyError, AttributeError, TypeError):
            return None
        if _capturing():
            raise UsageError("run() replays a graph of its own, so it cannot be captured")
        index = self._index
        for x, dtype in zip(given, types):  # noqa: B905 (the keyword takes time)
            if not (
                type(x) is torch.Tensor
                and x.dtype is dtype
                and x.get_device() == index
                and x.is_contiguous()
                and not x.is_neg()
            ):
                named = dict(zip(self.inputs, given, strict=True))
                conformed = conform_all(slot.runner.inputs, named, convert=convert)
                given, fed = [conformed[name] for name in self.inputs], None
                break
        with self._lock:
            if self._current_handle(index) != self._handle:
                self._move_to_current_stream()
            if not (fed and fed(given, self._handle)):
                for name, x in zip(self.inputs, given, strict=True):
                    slot.call.inputs[name].copy_(x.detach())
                slot.graph.replay()
            return {name: tensor.clone() for name, tensor in outputs}

    def _run_other(self, inputs: Mapping[str, Any], convert: bool) -> dict[str, torch.Tensor]:
        require_names(inputs, self.inputs)
        raise UsageError(f"{shapes_of(inputs)} is not in this runner's set: {self.shapes}")

    def _move_to_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._stream)  # All the shapes share their scratch memory.
        self._stream, self._handle = stream, stream.cuda_stream
        for tensor in self._memory:
            if tensor.is_cuda:
                tensor.record_stream(stream)


def shapes_of(inputs: Any) -> dict[str, Shape]:
    if not isinstance(inputs, Mapping) or not all(hasattr(x, "shape") for x in inputs.values()):
        raise UsageError("give tensors as a dict by name")
    return {name: tuple(tensor.shape) for name, tensor in inputs.items()}


@dataclass
class Memory:
    """The bytes that may still be spent on speed."""

    left: float

    def take(self, size: int) -> bool:
        if fits := size <= self.left:
            self.left -= size
        return fits


class Replayer(ShapeSet):
    """`static` are engines of the same graph, which are faster at their one shape."""

    def __init__(
        self,
        runner: Runner | Chain,
        memory: Memory,
        wanted: Collection[str] | None = None,
        static: Sequence[Runner] = (),
        watch: Watch | None = None,
    ) -> None:
        self.runner, self._budget, self._watch = runner, memory, watch
        self._static = {tuple(r.inputs[name].shape for name in runner.inputs): r for r in static}
        self._calls = Counter[object]()
        size = max(1, *(each.scratch_bytes for each in (runner, *static)))
        # Sizes that are given as values would be frozen into a graph.
        sized = any(spec.holds_sizes for spec in runner.inputs.values())
        self.captures = not sized and memory.take(size)
        self._scratch = torch.empty(
            size if self.captures else 0, dtype=torch.uint8, device=runner.device
        )
        super().__init__(list(runner.inputs), self._scratch, wanted)

    def _run_other(self, inputs: Mapping[str, Any], convert: bool) -> dict[str, torch.Tensor]:
        require_names(inputs, self.inputs)
        key = tuple(map(shapes_of(inputs).get, self.inputs))
        runner = self._static.get(key, self.runner)  # type: ignore[arg-type]
        outputs = runner.run(inputs, convert=convert)
        if self._watch:
            self._watch(outputs)
        with self._lock:
            if len(self._calls) > _MOST_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            if self.captures and self._calls[key] == RECURS:
                self._capture(
                    runner, inputs, sum(x.nbytes for x in (*inputs.values(), *outputs.values()))
                )
        return {name: x for name, x in outputs.items() if name in (self._wanted or outputs)}

    def _capture(self, runner: Runner | Chain, inputs: Mapping[str, Any], size: int) -> None:
        """A graph is kept only if it gives what a plain run does."""
        if not self._budget.take(size + _CONTEXT_BYTES):
            return
        self._move_to_current_stream()
        try:
            with torch.cuda.device(self.device):
                slot = Slot.capture(runner, inputs, self._scratch, watch=self._watch)
        except RunError:  # It has a branch, a loop or a size that depends on the data.
            self.captures = False
            return
        plain = slot.call.results()
        for tensor in slot.graph.outputs.values():
            tensor.view(-1).view(torch.uint8).bitwise_not_()  # So that doing nothing cannot pass.
        slot.graph.replay()
        limit = tolerance_for(runner.record.precision if runner.record else "fp16").nrmse
        if not faults(slot.graph.outputs, plain, limit):
            self.add(slot)
