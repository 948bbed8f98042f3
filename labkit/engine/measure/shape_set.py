"""Giving each of a known set of shapes its fastest engine, by timing all that could serve it."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from labkit.base.comparing import Tolerance, compare, tolerance_for
from labkit.base.files import StrPath
from labkit.base.shapes import Shape, fits, require_names, within
from labkit.engine.measure.contenders import Contender, checked_graph
from labkit.engine.measure.stopwatch import time_contenders
from labkit.engine.runtime.binding import Tensors
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.engine.runtime.runner import Runner, cuda_device
from labkit.engine.runtime.shape_set import ShapeSet, Slot, call_on_copies, shapes_of
from labkit.errors import MismatchError, RunError, UsageError
from labkit.shape_choice import MOST_ENGINES, Option, choose, memory_of


class ShapeSetRunner(ShapeSet):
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
        self.shapes = [shapes_of(example) for example in examples]
        if twice := [shapes for i, shapes in enumerate(self.shapes) if shapes in self.shapes[:i]]:
            raise UsageError(f"two examples have the shapes {twice[0]}")
        require_gpu("running an engine")
        self.device, self._engines = cuda_device(device), list(engines)
        with torch.cuda.device(self.device), tempfile.TemporaryDirectory() as scratch:
            # The winners are loaded twice, and TensorRT-RTX should compile them once.
            self._cache = runtime_cache or Path(scratch, "kernels")
            self.options = self._try_all(examples)
            self.chosen = choose(self.options, (memory_mib or math.inf) * 2**20)
            slots, memory = self._load(examples)
        super().__init__(list(self.shapes[0]), memory)
        for slot in slots:
            self.add(slot)

    @property
    def memory_mib(self) -> float:
        return memory_of(self.chosen) / 2**20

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
            for shape, profile in _servable(runner, self.shapes):
                slot = _capture(runner, path, profile, examples[shape], None)
                limit = tolerance_for(runner.record.precision).nrmse
                first, its_limit = answers.setdefault(shape, (slot.call.results(), limit))
                both = Tolerance(limit + its_limit, "each engine may be off by its own tolerance")
                agreement = compare(slot.call.outputs, first, both)
                if not agreement:
                    raise MismatchError(
                        f"{os.fspath(path)} disagrees with an earlier engine on "
                        f"{self.shapes[shape]}: {agreement.problem}"
                    )
                replay = {"": Contender(slot.graph.replay, agreement)}
                ms = time_contenders(replay, samples=10, burst=6)[""].clocks["gpu"].median
                buffers = sum(tensor.nbytes for tensor in slot.call.tensors)
                sizes = runner.record.plan_bytes, runner.scratch_bytes, buffers
                options.append(Option(shape, engine, profile, ms, *sizes))
                del slot, replay
            del runner
        if unserved := [shapes for i, shapes in enumerate(self.shapes) if i not in answers]:
            raise UsageError(f"no engine has a profile for {unserved[0]}")
        return sorted(options, key=lambda option: option.shape)

    def _load(self, examples: Sequence[Mapping[str, Any]]) -> tuple[list[Slot], torch.Tensor]:
        runners = {engine: self._open(engine) for engine in {o.engine for o in self.chosen}}
        size = max(1, *(option.scratch_bytes for option in self.chosen))
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        slots = []
        for option in self.chosen:
            runner, path = runners[option.engine], self._engines[option.engine]
            slots.append(_capture(runner, path, option.profile, examples[option.shape], scratch))
        return slots, scratch


def _capture(
    runner: Runner, engine: StrPath, profile: int, example: Tensors, scratch: torch.Tensor | None
) -> Slot:
    assert runner.record is not None
    where = f"{shapes_of(example)} in profile {profile} of {os.fspath(engine)}"
    try:
        slot = Slot.capture(
            runner, call_on_copies(runner, example, scratch=scratch, profile=profile)
        )
    except RunError as error:
        raise RunError(f"for {where}, {error}") from error
    enqueued = slot.call.results()
    judge = partial(compare, reference=enqueued, precision=runner.record.precision)
    found = checked_graph(slot.graph, judge).comparison
    if found is not None and (problem := found.problem):
        raise RunError(f"for {where}, the graph does not give what a plain run does: {problem}")
    return slot


def _servable(runner: Runner, examples: Sequence[dict[str, Shape]]) -> Iterator[tuple[int, int]]:
    """Each example's number with each profile that takes its shapes."""
    specs = runner.inputs.values()
    for number, shapes in enumerate(examples):
        require_names(shapes, runner.inputs)
        if not all(fits(shapes[spec.name], spec.shape) for spec in specs):
            continue
        for profile in range(runner.raw.num_optimization_profiles):
            if all(within(shapes[s.name], s.ranges[profile]) for s in specs if s.ranges):
                yield number, profile
