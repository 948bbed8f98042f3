"""The cache of CUDA graphs: one for each shape, in one scratch buffer."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from labkit.base.comparing import faults, tolerance_for
from labkit.base.records.bundle import ALARM
from labkit.base.shapes import Shape, require_names
from labkit.engine.runtime.binding import TensorSpec, conform_all
from labkit.engine.runtime.call import Call, Context, enqueue_for_outputs
from labkit.engine.runtime.chain import Chain, ChainCall
from labkit.engine.runtime.cuda_graph import EDITABLE, CudaGraph, FedGraph
from labkit.engine.runtime.runner import Runner
from labkit.engine.runtime.state import State
from labkit.errors import RunError, UsageError

_capturing, _shape = torch.cuda.is_current_stream_capturing, attrgetter("shape")
Key = tuple[Shape, ...]
Watch = Callable[[Mapping[str, torch.Tensor]], None]
"""Queues some work on a run's outputs."""
# Preparing a shape takes as long as hundreds of calls, so it has to come this often first.
RECURS = 3
_MOST_COUNTED = 10_000
_CONTEXT_BYTES = (
    16 << 20
)  # What TensorRT and the driver hold for one graph, most of it on the host.
_BACKGROUND = ThreadPoolExecutor(1, "labkit-shapes")


@dataclass(frozen=True)
class Slot:
    runner: Runner | Chain
    call: Call | ChainCall
    graph: CudaGraph

    @classmethod
    def capture(
        cls, runner: Runner | Chain, call: Call | ChainCall, then: Watch | None = None
    ) -> "Slot":
        """From here on the call is the graph's, which ends in whatever `then` queues."""
        with torch.cuda.device(runner.device):
            return cls(runner, call, CudaGraph(partial(enqueue_for_outputs, call, then)))


def call_on_copies(
    runner: Runner | Chain, example: Mapping[str, Any], **options: Any
) -> Call | ChainCall:
    """It has run once, so its kernels are compiled and its outputs are those of a plain run."""
    with torch.inference_mode(False):  # A run writes to them, in whichever mode it is called.
        given = conform_all(runner.inputs, example, convert=True)
        call = runner.prepare({name: x.clone() for name, x in given.items()}, **options)
        call.enqueue()
    for context in _contexts_of(call):
        if context.cache:
            context.cache.save()
    return call


def _contexts_of(call: Call | ChainCall) -> list[Context]:
    return [each.context for each in ([call] if isinstance(call, Call) else call.calls.values())]


class ShapeSet:
    """Subclasses choose the slots. Of the outputs it returns those `wanted`, or all."""

    def __init__(
        self, inputs: Sequence[str], scratch: torch.Tensor, wanted: Collection[str] | None = None
    ) -> None:
        self.inputs, self.device, self._wanted = list(inputs), scratch.device, wanted
        self.shapes: list[dict[str, Shape]] = []
        self._slots: dict[Key, tuple[Any, ...]] = {}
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

    def replay(
        self, given: Sequence[Any], convert: bool, state: State | None = None
    ) -> dict[str, torch.Tensor] | None:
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
            if state:
                state.take(slot.graph.outputs)
                return {name: x.clone() for name, x in outputs if name not in state.outputs}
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
    """`static` are engines of the same graph, each of whose profiles is faster at its one shape.

    A shape that recurs is compiled on another thread, and until then it runs plainly.
    """

    def __init__(
        self,
        runner: Runner | Chain,
        memory: Memory,
        wanted: Collection[str] | None = None,
        static: Sequence[Runner] = (),
        watch: Watch | None = None,
    ) -> None:
        self.runner, self._budget, self._watch = runner, memory, watch
        self._static = {
            tuple(_shape_in(engine.inputs[name], profile) for name in runner.inputs): engine
            for engine in static
            for profile in range(engine.raw.num_optimization_profiles)
        }
        self._calls, self._coming = Counter[Key](), dict[Key, Future[Call | ChainCall]]()
        size = max(1, *(each.scratch_bytes for each in (runner, *static)))
        # Sizes that are given as values would be frozen into a graph.
        sized = any(spec.holds_sizes for spec in runner.inputs.values())
        self.captures = not sized and memory.take(size)
        self._scratch = torch.empty(
            size if self.captures else 0, dtype=torch.uint8, device=runner.device
        )
        super().__init__(list(runner.inputs), self._scratch, wanted)
        self._aside = torch.cuda.Stream(self.device)

    def runner_for(self, inputs: Mapping[str, Any]) -> Runner | Chain:
        return self._static.get(self._key(inputs), self.runner)

    def prepare(self, inputs: Mapping[str, Any]) -> bool:
        """Capture these inputs' shapes now. False if there is no memory for it, or no way."""
        with self._lock, torch.cuda.device(self.device):
            if self.captures and self._key(inputs) not in self._slots:
                self._move_to_current_stream()
                self._capture(
                    partial(call_on_copies, self.runner_for(inputs), inputs, scratch=self._scratch)
                )
            return self._key(inputs) in self._slots

    def capture_on(self, inputs: Mapping[str, torch.Tensor], then: Watch) -> Slot:
        """A graph that reads these very tensors, for the caller to replay."""
        runner, scratch = self.runner_for(inputs), self._scratch if self.captures else None
        return Slot.capture(runner, runner.prepare(inputs, scratch=scratch), then)

    def _key(self, inputs: Mapping[str, Any]) -> Key:
        return tuple(map(shapes_of(inputs).__getitem__, self.inputs))

    def _run_other(self, inputs: Mapping[str, Any], convert: bool) -> dict[str, torch.Tensor]:
        require_names(inputs, self.inputs)
        key, runner = self._key(inputs), self.runner_for(inputs)
        outputs = runner.run(inputs, convert=convert)
        if self._watch:
            self._watch(outputs)
        with self._lock, torch.cuda.device(self.device):
            if len(self._calls) > _MOST_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            if done := next((k for k, future in self._coming.items() if future.done()), None):
                self._capture(self._coming.pop(done).result)
            elif self._calls[key] >= RECURS and not self._coming and self._has_room(outputs):
                self._calls[key] = -_MOST_COUNTED  # If it fails, it is not soon tried again.
                given = conform_all(runner.inputs, inputs, convert=True)
                copies = {name: x.clone() for name, x in given.items()}
                self._aside.wait_stream(torch.cuda.current_stream())
                self._coming[key] = _BACKGROUND.submit(self._compile, runner, copies)
        return {name: x for name, x in outputs.items() if name in (self._wanted or outputs)}

    def _has_room(self, outputs: Mapping[str, torch.Tensor]) -> bool:
        size = _CONTEXT_BYTES + sum(x.nbytes for x in outputs.values())
        return self.captures and size + len(self._scratch) <= self._budget.left

    def _compile(self, runner: Runner | Chain, inputs: Mapping[str, Any]) -> Call | ChainCall:
        """In scratch memory of its own, since the caller goes on using the shared one."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._aside):
            call = call_on_copies(runner, inputs, scratch=torch.empty_like(self._scratch))
            self._aside.synchronize()
        for context in _contexts_of(call):
            context.work_in(self._scratch)
        return call

    def _capture(self, compiled: Callable[[], Call | ChainCall]) -> None:
        """A graph is kept only if it gives what a plain run does."""
        try:
            call = compiled()
            self._move_to_current_stream()
            plain, runner = call.results(), self.runner_for(call.inputs)
            size = sum(x.nbytes for x in (*call.inputs.values(), *plain.values()))
            # Inputs that break a guard would set off the alarm again.
            if any(plain.get(ALARM, ())) or not self._budget.take(size + _CONTEXT_BYTES):
                return
            slot = Slot.capture(runner, call, self._watch)
        except (RunError, torch.OutOfMemoryError):  # As with a branch, or a size that data decides.
            self.captures = False
            return
        for tensor in slot.graph.outputs.values():
            tensor.view(-1).view(torch.uint8).bitwise_not_()  # So that doing nothing cannot pass.
        slot.graph.replay()
        limit = tolerance_for(runner.record.precision if runner.record else "fp16").nrmse
        if not faults(slot.graph.outputs, plain, limit):
            self.add(slot)


def _shape_in(spec: TensorSpec, profile: int) -> Shape:
    return spec.ranges[profile][1] if spec.ranges else spec.shape
