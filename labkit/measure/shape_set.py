"""A runner for a known set of shapes, each with its fastest engine and a CUDA graph of its own."""

import math
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from labkit.engine.binding import choose_profile, conform, require_names
from labkit.engine.call import Call, Tensors
from labkit.engine.cuda_graph import CudaGraph, require_gpu
from labkit.engine.network import fits
from labkit.engine.runner import Runner, cuda_device
from labkit.errors import MismatchError, RunError, UsageError
from labkit.files import StrPath
from labkit.measure.contenders import Contender, check_replays
from labkit.measure.parity import compare
from labkit.measure.shape_choice import MOST_ENGINES, Option, choose, memory_of
from labkit.measure.stopwatch import time_contenders
from labkit.numerics import Tolerance, tolerance_for

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class _Slot:
    call: Call
    graph: CudaGraph


class ShapeSetRunner:
    """Tries every engine and profile on each example's shape, and keeps the best that fit.

    The engines must be of one model. `memory_mib` bounds what is kept: the engines' plans, one
    scratch buffer, and each shape's inputs and outputs. `options` lists all that was timed.
    """

    def __init__(
        self,
        engines: Sequence[StrPath],
        examples: Sequence[Mapping[str, Any]],
        *,
        memory_mib: float | None = None,
        device: torch.device | str | int = "cuda",
        runtime_cache: StrPath | None = None,
    ) -> None:
        if isinstance(engines, str | os.PathLike) or not 0 < len(engines) <= MOST_ENGINES:
            raise UsageError(f"give a list of 1 to {MOST_ENGINES} engines")
        if isinstance(examples, Mapping) or not examples:
            raise UsageError("give a list of example inputs, one dict for each shape")
        if memory_mib is not None and not memory_mib > 0:
            raise UsageError(f"memory_mib is a positive number, not {memory_mib}")
        self.shapes = [_shapes_of(example) for example in examples]
        if twice := [shapes for i, shapes in enumerate(self.shapes) if shapes in self.shapes[:i]]:
            raise UsageError(f"two examples have the shapes {twice[0]}")
        require_gpu("running an engine")
        self.device, self._engines = cuda_device(device), list(engines)
        self._lock = threading.Lock()
        with torch.cuda.device(self.device), tempfile.TemporaryDirectory() as scratch:
            # The winners are loaded twice, and TensorRT-RTX should compile them once.
            self._cache = runtime_cache or Path(scratch, "kernels")
            self.options = self._try_all(examples)
            self.chosen = choose(self.options, (memory_mib or math.inf) * 2**20)
            self._slots = self._load(examples)
            self._stream = torch.cuda.current_stream()

    @property
    def memory_mib(self) -> float:
        return memory_of(self.chosen) / 2**20

    def run(self, inputs: Mapping[str, Any], *, convert: bool = False) -> dict[str, torch.Tensor]:
        """Queue a copy of the inputs and a replay of their shape's graph, into new outputs."""
        require_names(inputs, self.inputs)
        if (shapes := _shapes_of(inputs)) not in self.shapes:
            raise UsageError(f"{shapes} is not in this runner's set: {self.shapes}")
        runner, slot = self._slots[self.shapes.index(shapes)]
        given = {n: conform(spec, inputs[n], convert=convert) for n, spec in runner.inputs.items()}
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

    def table(self) -> pd.DataFrame:
        """Every option that was timed, and whether it was chosen."""
        rows = [
            asdict(o) | {"shape": self.shapes[o.shape], "chosen": o in self.chosen}
            for o in self.options
        ]
        return pd.DataFrame(rows)

    def _open(self, engine: int) -> Runner:
        runner = Runner(self._engines[engine], device=self.device, runtime_cache=self._cache)
        if sized := [name for name, spec in runner.inputs.items() if spec.holds_sizes]:
            raise UsageError(
                f"the values of {sized} are sizes, which one graph a shape cannot serve"
            )
        return runner

    def _try_all(self, examples: Sequence[Mapping[str, Any]]) -> list[Option]:
        """One engine is loaded at a time, and no option counts until its output is checked."""
        options = []
        answers: dict[int, tuple[Tensors, float]] = {}
        for engine, path in enumerate(self._engines):
            runner = self._open(engine)
            assert runner.record is not None
            for shape, profile in _servable(runner, examples):
                slot = self._capture(runner, engine, profile, examples[shape], None)
                limit = tolerance_for(runner.record.precision).nrmse
                first, its_limit = answers.setdefault(shape, (slot.call.results(), limit))
                both = Tolerance(limit + its_limit, "each engine may be off by its own tolerance")
                agreement = compare(slot.call.outputs, first, both)
                if not agreement:
                    raise MismatchError(
                        f"{os.fspath(path)} disagrees with an earlier engine on "
                        f"{self.shapes[shape]}: {agreement.problem}"
                    )
                timings = time_contenders(
                    {"": Contender(slot.graph.replay, agreement)}, samples=10, burst=6
                )
                buffers = sum(
                    t.nbytes for t in (*slot.call.inputs.values(), *slot.call.outputs.values())
                )
                sizes = runner.record.plan_bytes, runner.scratch_bytes, buffers
                options.append(
                    Option(shape, engine, profile, timings[""].clocks["gpu"].median, *sizes)
                )
                del slot, timings
            del runner
        if unserved := [shapes for i, shapes in enumerate(self.shapes) if i not in answers]:
            raise UsageError(f"no engine has a profile for {unserved[0]}")
        return sorted(options, key=lambda option: option.shape)

    def _load(self, examples: Sequence[Mapping[str, Any]]) -> list[tuple[Runner, _Slot]]:
        runners = {engine: self._open(engine) for engine in {o.engine for o in self.chosen}}
        size = max(1, *(option.scratch_bytes for option in self.chosen))
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.inputs, self._memory, slots = list(self.shapes[0]), [scratch], []
        for option in self.chosen:
            runner = runners[option.engine]
            slot = self._capture(
                runner, option.engine, option.profile, examples[option.shape], scratch
            )
            self._memory += [*slot.call.inputs.values(), *slot.call.outputs.values()]
            slots.append((runner, slot))
        return slots

    def _capture(
        self,
        runner: Runner,
        engine: int,
        profile: int,
        example: Mapping[str, Any],
        scratch: torch.Tensor | None,
    ) -> _Slot:
        assert runner.record is not None
        with torch.inference_mode(False):  # run() writes to them, in whichever mode it is called.
            own = {
                n: conform(s, example[n], convert=True).clone() for n, s in runner.inputs.items()
            }
            call = runner.prepare(own, profile=profile, scratch=scratch)
        where = f"{_shapes_of(example)} in profile {profile} of {os.fspath(self._engines[engine])}"
        try:
            graph = call.capture()
        except RunError as error:
            raise RunError(f"for {where}, {error}") from error
        enqueued = call.results()  # From the runs that come before a capture.
        if problem := check_replays(graph, enqueued, runner.record.precision).problem:
            raise RunError(f"for {where}, the graph does not give what a plain run does: {problem}")
        if runner.runtime_cache:
            runner.runtime_cache.save()
        return _Slot(call, graph)


def _shapes_of(inputs: Any) -> Shapes:
    if not isinstance(inputs, Mapping) or not all(hasattr(x, "shape") for x in inputs.values()):
        raise UsageError("give tensors as a dict by name")
    return {name: tuple(tensor.shape) for name, tensor in inputs.items()}


def _servable(runner: Runner, examples: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, int]]:
    """Each example's number with each profile that takes it."""
    specs, count = list(runner.inputs.values()), runner.raw.num_optimization_profiles
    for number, example in enumerate(examples):
        require_names(example, runner.inputs)
        if not all(fits(tuple(example[spec.name].shape), spec.shape) for spec in specs):
            continue
        for profile in range(count):
            try:
                choose_profile(specs, example, count, profile)
            except UsageError:
                continue
            yield number, profile
