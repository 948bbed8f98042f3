"""Stage 5: the engine on the GPU, held to the reference, then timed or searched for its fault."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import growth, tolerance_of
from labkit.check.reference import Reference, runnable
from labkit.check.repair import Candidate
from labkit.check.tracing import JUDGE_ENGINE, Tracer, allowing_for_tf32
from labkit.check.workdir import Feeds
from labkit.errors import CrashError, LabkitError, RunError
from labkit.export.onnx_runtime import time_session
from labkit.measure.parity import Comparison, worst
from labkit.measure.timings import Clock, Stats, Timings
from labkit.numerics import Tolerance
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

    def run(self) -> "GpuRun":
        try:
            self._run()
        except LabkitError as error:
            self.candidate.tested.workdir.worker.stop()  # CUDA does not recover from some errors.
            message = f"The engine builds, and running it failed: {error}"
            failure = Failure("crash" if isinstance(error, CrashError) else "run", None, message)
            self.findings += findings_of("failure", failure, None)
        return self

    def _run(self) -> None:
        tested, built = self.candidate.tested, self.candidate.built
        assert built is not None and built.plan is not None
        verdict = self._race(built.plan, tolerance_of(built.model))
        if verdict is None:
            return
        if wider := allowing_for_tf32(verdict, tested):
            verdict = self._race(built.plan, wider)
            self.notes.append(wider.reason)
        assert verdict is not None
        if not verdict:
            self._trace(verdict, tested.feeds, "")
        elif self._corners_are_right(built.plan, verdict.tolerance):
            self._set_beside_baseline()

    def _race(self, plan: Path, tolerance: Tolerance) -> Comparison | None:
        """The engine's worst comparison, if there is a reference."""
        tested = self.candidate.tested
        raced: tuple[Timings, dict[str, str]] = tested.workdir.worker.call(
            _RACE, plan, tested.feeds, tested.reference, tolerance, _pickled(tested)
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

    def _corners_are_right(self, plan: Path, tolerance: Tolerance) -> bool:
        tested, workdir = self.candidate.tested, self.candidate.tested.workdir
        for end, feeds in tested.corners():
            try:
                reference = Reference.of(tested.model, feeds, workdir)
            except RunError as error:
                self.gaps.append(f"The {end} shapes: ONNX Runtime failed on them ({error}).")
                continue
            if reference.with_nan:
                self.gaps.append(f"The {end} shapes: the reference has NaN there.")
                continue
            found: Comparison = workdir.worker.call(JUDGE_ENGINE, plan, feeds, reference, tolerance)
            self.comparisons[f"engine, {end} shapes"] = found
            if not found:
                self._trace(found, feeds, f" at the {end} shapes")
                return False
        return True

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

    def _trace(self, verdict: Comparison, feeds: Feeds, where: str) -> None:
        candidate, precision = self.candidate, self.candidate.in_16_bits.precision
        tracer = Tracer(candidate.repaired, candidate.tested, precision, candidate.keep, feeds)
        node = (boundary := tracer.bisect(verdict)).node
        wrong = Difference(verdict.problem, node, precision, where, growth(boundary))
        self.findings += findings_of("engine", wrong, node)
        self.timings = [
            _row(row["name"], self.gpu, reason="the engine is wrong") for row in self.timings
        ]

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
