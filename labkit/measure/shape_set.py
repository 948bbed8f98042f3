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

from labkit.errors import MismatchError, RunError, UsageError
from labkit.files import StrPath
from labkit.measure.contenders import Contender, checked_graph
from labkit.measure.parity import compare
from labkit.measure.shape_choice import MOST_ENGINES, Option, choose, memory_of
from labkit.measure.stopwatch import time_contenders
from labkit.numerics import Tolerance, tolerance_for
from labkit.runtime.binding import choose_profile, conform
from labkit.runtime.call import Tensors
from labkit.runtime.cuda_graph import require_gpu
from labkit.runtime.runner import Runner, cuda_device
from labkit.runtime.shape_set import ShapeSet, Slot, shapes_of
from labkit.shapes import fits, require_names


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
            super().__init__(*self._load(examples))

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

    def _load(self, examples: Sequence[Mapping[str, Any]]) -> tuple[list[Slot], torch.Tensor]:
        runners = {engine: self._open(engine) for engine in {o.engine for o in self.chosen}}
        size = max(1, *(option.scratch_bytes for option in self.chosen))
        scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        return [
            self._capture(runners[o.engine], o.engine, o.profile, examples[o.shape], scratch)
            for o in self.chosen
        ], scratch

    def _capture(
        self,
        runner: Runner,
        engine: int,
        profile: int,
        example: Mapping[str, Any],
        scratch: torch.Tensor | None,
    ) -> Slot:
        assert runner.record is not None
        with torch.inference_mode(False):  # run() writes to them, in whichever mode it is called.
            own = {
                n: conform(s, example[n], convert=True).clone() for n, s in runner.inputs.items()
            }
            call = runner.prepare(own, profile=profile, scratch=scratch)
        where = f"{shapes_of(example)} in profile {profile} of {os.fspath(self._engines[engine])}"
        try:
            graph = call.capture()
        except RunError as error:
            raise RunError(f"for {where}, {error}") from error
        enqueued = call.results()  # From the runs that come before a capture.
        judge = partial(compare, reference=enqueued, precision=runner.record.precision)
        if (found := checked_graph(graph, judge).comparison) is not None and (
            problem := found.problem
        ):
            raise RunError(f"for {where}, the graph does not give what a plain run does: {problem}")
        if runner.runtime_cache:
            runner.runtime_cache.save()
        return Slot(runner, call, graph)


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
