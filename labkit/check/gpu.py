"""Stage 6: the engine on the GPU, held to the reference, then timed or searched for its fault."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import growth, tolerance_of
from labkit.check.reference import Reference, runnable
from labkit.check.repair import Candidate
from labkit.check.tracing import Tracer
from labkit.errors import CrashError, LabkitError, RunError
from labkit.export.onnx_runtime import time_session
from labkit.measure.parity import worst
from labkit.measure.timings import Clock, Stats, Timings
from labkit.numerics import TOLERANCES, Tolerance
from labkit.records.stored import Row
from labkit.rules.rule import Difference, Failure

_RACE = "labkit.check.gpu_worker:race"
_ENGINES = ("engine", "engine + graph")
_NO_GRAPH = (
    "The engine under a CUDA graph: it cannot be captured, as happens with a branch or a loop that "
    "depends on the data."
)


@dataclass
class GpuRun(Outcome):
    candidate: Candidate
    gpu: str
    _sizes: str = ""

    def run(self) -> "GpuRun":
        try:
            self._run()
        except LabkitError as error:
            self.candidate.tested.workdir.worker.stop()  # CUDA does not recover from some errors.
            crashed = isinstance(error, CrashError)
            failure = Failure("crash" if crashed else "run", None, str(error), at=self._sizes)
            self.findings += findings_of("failure", failure, None)
        if self.findings:
            reason = "the engine is wrong"
            self.timings = [_row(row["name"], self.gpu, reason=reason) for row in self.timings]
        return self

    def _run(self) -> None:
        candidate, tested, built = self.candidate, self.candidate.tested, self.candidate.built
        assert built is not None and built.plan is not None
        samples, precision = candidate.in_16_bits.samples, candidate.in_16_bits.precision
        if not samples:
            self._race(built.plan, None, tolerance_of(built.model))
            return
        tracer, others = Tracer(candidate.repaired, tested, precision, candidate.keep), []
        for sample in samples:
            self._sizes = sample.sizes
            judge = partial(self._race, built.plan) if sample is samples[0] else None
            judged = tracer.hold(built.plan, built.model, tested.model, sample, judge=judge)
            others += [] if judge else [judged]
            self.notes += [f"engine: {judged.note}"] * bool(judge and judged.note)
            if not judged:
                node = (boundary := tracer.bisect(judged)).node
                problem = judged.comparison.problem
                wrong = Difference(problem, node, precision, sample.where, growth(boundary))
                self.findings += findings_of("engine", wrong, node)
                break
        self.record("engine", others)
        raised = {found.tolerance for found in self.comparisons.values()} - {*TOLERANCES.values()}
        self.notes += [max(raised, key=lambda each: each.nrmse).reason] if raised else []
        if not self.findings:
            self._set_beside_baseline()

    def _race(self, plan: Path, reference: Reference | None, tolerance: Tolerance) -> Any:
        """Compare and time. Returns the engine's worst Comparison, if there is a reference."""
        tested = self.candidate.tested
        raced: tuple[Timings, dict[str, str]] = tested.workdir.worker.call(
            _RACE, plan, tested.feeds, reference, tolerance, _pickled(tested), tested.reference
        )
        timings, absent = raced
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
