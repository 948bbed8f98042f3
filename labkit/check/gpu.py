"""Stage 6: the engine on the GPU, held to the reference, repaired if it is wrong, and timed."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from labkit.check.engine_repair import EngineRepair
from labkit.check.findings import Outcome, findings_of
from labkit.check.lowering import tolerance_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.reference import Reference, Sample, runnable
from labkit.check.repair import Candidate
from labkit.check.shapes_option import spell_sizes
from labkit.check.static_engines import faster_static_engines
from labkit.check.ties import Judged
from labkit.check.tracing import RUN, Tracer, engine_runner
from labkit.check.workdir import Feeds
from labkit.errors import CrashError, LabkitError, RunError
from labkit.export.onnx_runtime import time_session
from labkit.graph.analysis import coarsest_arithmetic
from labkit.measure.parity import worst
from labkit.measure.timings import Clock, Stats, Timings
from labkit.numerics import TOLERANCES, Tolerance
from labkit.records.bundle import ENGINE
from labkit.records.check import TIME_BUDGET
from labkit.records.stored import Row
from labkit.rules.rule import Failure

_RACE = "labkit.check.gpu_worker:race"
_MOST_REPAIRS = 4
_ENGINES = ("engine", "engine + graph")
_NO_GRAPH = (
    "The engine under a CUDA graph: it cannot be captured, as happens with a branch or a loop that "
    "depends on the data."
)


@dataclass
class GpuRun(Outcome):
    """`obstacle` is set if no right engine came of it. A `tolerance` replaces the graph's own."""

    candidate: Candidate
    gpu: str
    time_budget: float = TIME_BUDGET
    tolerance: Tolerance | None = None
    timed: bool = True
    final: bool = True
    """False if another engine is to take its place, so that no static ones are sought."""
    obstacle: str | None = None
    static: list[tuple[Sample, Path]] = field(default_factory=list)
    outside_ms: float | None = None
    _judged: list[Judged] = field(default_factory=list)
    _sizes: str = ""

    def run(self) -> "GpuRun":
        repair = EngineRepair(self.candidate, time.monotonic() + self.time_budget)
        try:
            self._run(repair)
        except LabkitError as error:
            self.candidate.tested.workdir.worker.stop()  # CUDA does not recover from some errors.
            crashed = isinstance(error, CrashError)
            failure = Failure("crash" if crashed else "run", None, str(error), at=self._sizes)
            self.findings = findings_of("failure", failure, None)
            self.obstacle = "the engine does not run"
        self.findings += repair.findings
        if self.obstacle:
            reason = "the engine is wrong"
            self.timings = [_row(row["name"], self.gpu, reason=reason) for row in self.timings]
        return self

    def expected(self, sample: Sample) -> tuple[Feeds, Feeds]:
        """The outputs that the engine was held to, and what a hybrid's parts handed each other."""
        judged = next(each for each in self._judged if each.sample is sample)
        reference, folder = judged.forced or sample.reference, self._folder
        if not reference.decisions and (folder / ENGINE).exists():
            return reference.outputs, {}
        folder = next((plan.parent for own, plan in self.static if own is sample), folder)
        values: Feeds = self.candidate.tested.workdir.worker.call(RUN, folder, sample.feeds)
        between = {n: a for n, a in values.items() if n not in reference.outputs | sample.feeds}
        settled = reference.settled(values, judged.comparison.tolerance.nrmse)
        return settled, {} if (folder / ENGINE).exists() else between

    def set_beside(self, other: "GpuRun", name: str) -> float | None:
        """Add the other engine's times under `name`. Returns how many times as fast this one is."""
        rows = (
            [r for r in run.timings if r["name"] in _ENGINES and r["gpu_ms"]]
            for run in (self, other)
        )
        ours, theirs = (min(each, key=lambda row: row["gpu_ms"], default=None) for each in rows)
        if not (ours and theirs):
            return None
        self.timings.append(theirs | {"name": f"{name} {theirs['name']}"})
        return float(theirs["gpu_ms"] / ours["gpu_ms"])

    @property
    def _folder(self) -> Path:
        assert self.candidate.built is not None and self.candidate.built.folder is not None
        return self.candidate.built.folder

    def _run(self, repair: EngineRepair) -> None:
        candidate, samples = self.candidate, self.candidate.in_16_bits.samples
        assert candidate.built is not None
        if not samples:
            self._race(None, tolerance_of(candidate.built.model))
            return
        target = candidate.tested.target
        for last_chance in (*[False] * _MOST_REPAIRS, True):
            if (wrong := self._first_wrong()) is not None and target:
                run = partial(engine_runner, self._folder, candidate.tested.workdir)
                if wider := target.allowing(wrong, run):
                    self.tolerance = wider
                    wrong = self._first_wrong()
            if wrong is None:
                break
            self.tolerance = wrong.comparison.tolerance  # More fp32 must not raise the bar.
            if last_chance or not repair.run(wrong):
                self.obstacle = "the fault shows only in the engine, and no change to it was right"
                return
        candidate.repairs += repair.changes()
        self.notes += repair.notes
        raised = {found.tolerance for found in self.comparisons.values()} - {*TOLERANCES.values()}
        self.notes += [max(raised, key=lambda each: each.nrmse).reason] if raised else []
        if self.timed:
            self._set_beside_baseline()
        tolerance = self._judged[0].comparison.tolerance
        for sample, plan, gain in faster_static_engines(
            candidate, self._tracer(), tolerance, repair.deadline * self.final
        ):
            self.static.append((sample, plan))
            sizes = spell_sizes(
                {name: sample.feeds[name].shape for name in candidate.tested.profile}
            )
            self.notes.append(f"At {sizes} the bundle has a static engine, {gain:.2g}× as fast.")

    def _tracer(self) -> Tracer:
        candidate = self.candidate
        return Tracer(
            candidate.repaired, candidate.tested, candidate.in_16_bits.precision, candidate.keep
        )

    def _first_wrong(self) -> Judged | None:
        candidate, tracer, self._judged = self.candidate, self._tracer(), []
        assert candidate.built is not None
        self.comparisons, self.notes = {}, []
        for sample in candidate.in_16_bits.samples:
            self._sizes, race = (
                sample.sizes,
                self._race if self.timed and not self._judged else None,
            )
            graphs = candidate.built.model, candidate.tested.model
            judged = tracer.hold(self._folder, *graphs, sample, self.tolerance, race)
            self.notes += [f"engine: {judged.note}"] * bool(race and judged.note)
            self._judged.append(judged)
            if not judged:
                break
        self.record("engine", self._judged[self.timed :])
        return None if judged else judged

    def _race(self, reference: Reference | None, tolerance: Tolerance) -> Any:
        """Compare and time. Returns the engine's worst Comparison, if there is a reference."""
        tested = self.candidate.tested
        # On the GPU torch draws noise of its own, and selects by its own rounding.
        for_torch = None if tested.noise or tested.data_sized else tested.reference
        raced: tuple[Timings, dict[str, str], float | None] = tested.workdir.worker.call(
            _RACE,
            *(self._folder, tested.feeds, reference, tolerance),
            *(_pickled(tested), for_torch, coarsest_arithmetic(self.candidate.shipped)),
        )
        timings, absent, self.outside_ms = raced
        entries = timings.contenders.items()
        self.timings = [_row(name, self.gpu, t.clocks, t.objection) for name, t in entries]
        self.timings += [_row(name, self.gpu, reason=reason) for name, reason in absent.items()]
        self.notes, self.gaps = list(timings.warnings), [_NO_GRAPH] * ("engine + graph" in absent)
        self.comparisons = {
            name: timing.comparison
            for name, timing in entries
            if name in _ENGINES and timing.comparison is not None
        }
        return worst(self.comparisons.values()) if self.comparisons else None

    def _set_beside_baseline(self) -> None:
        if not self._baselines():
            self._time_onnx_runtime()
        if best := min(self._baselines(), key=lambda row: row["end_to_end_ms"], default=None):
            for row in self.timings:
                if row["name"] in _ENGINES and row["end_to_end_ms"]:
                    row["speedup"] = best["end_to_end_ms"] / row["end_to_end_ms"]
                    row["over"] = best["name"]

    def _baselines(self) -> list[Row]:
        return [row for row in self.timings if row["name"] not in _ENGINES and row["end_to_end_ms"]]

    def _time_onnx_runtime(self) -> None:
        tested, workdir = self.candidate.tested, self.candidate.tested.workdir
        graph = runnable(tested.model)
        types = {v.name: v.dtype.numpy() for v in graph.graph.inputs if v.dtype}
        feeds = {name: array.astype(types[name]) for name, array in tested.feeds.items()}
        try:
            with workdir.written(graph) as path:
                times, on_cpu, count = workdir.worker.call(time_session, path, feeds)
        except RunError as error:
            self.timings.append(_row("ONNX Runtime", None, reason=str(error)))
            return
        partly = f", with {on_cpu} of {count} nodes on the CPU" if on_cpu else ""
        device = "CPU" if on_cpu == count else f"{self.gpu}{partly}"
        reason = "in fp32, from NumPy arrays, and timed end to end only"
        self.timings.append(_row("ONNX Runtime", device, {"end_to_end": Stats.of(times)}, reason))


def _pickled(tested: ModelUnderTest) -> bytes | None:
    """None for an ONNX file, and for a model that cannot leave this process."""
    if tested.torch is not None:
        with suppress(Exception):
            return cloudpickle.dumps(tested.torch)
    return None


def _row(
    name: str, device: str | None, clocks: Mapping[Clock, Stats] = {}, reason: str | None = None
) -> Row:
    row: Row = {"name": name, "device": device}
    for clock in ("gpu", "end_to_end"):
        stats = clocks.get(clock)
        row |= {f"{clock}_ms": stats and stats.median, f"{clock}_spread_ms": stats and stats.spread}
    return row | {"speedup": None, "over": None, "reason": reason}
