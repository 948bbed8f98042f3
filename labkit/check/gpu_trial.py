"""The engine on the GPU: held to the reference, and then timed or searched for its fault."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from labkit.check.bench import Feeds
from labkit.check.findings import Finding, finding
from labkit.check.halving import growth, tolerance_of
from labkit.check.reference import Reference, runnable
from labkit.check.repairs import Candidate
from labkit.check.result import Row
from labkit.check.subject import Subject
from labkit.check.tracing import Tracer, allowing_for_tf32
from labkit.check.worker import CrashError
from labkit.errors import LabkitError, RunError
from labkit.measure.parity import Comparison
from labkit.measure.timings import Clock, Stats
from labkit.numerics import Tolerance
from labkit.onnx_runtime import time_session

_NO_GRAPH = (
    "The engine under a CUDA graph: it cannot be captured, as happens with a branch or a loop that "
    "depends on the data."
)


@dataclass
class GpuTrial:
    candidate: Candidate
    gpu: str
    findings: list[Finding] = field(default_factory=list)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    timings: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def run(self) -> "GpuTrial":
        try:
            self._run()
        except LabkitError as error:
            self.candidate.bench.worker.stop()  # CUDA does not recover from some errors.
            code = "tensorrt-crashed" if isinstance(error, CrashError) else "engine-failed"
            message = f"The engine builds, and running it failed: {error}"
            self.findings.append(finding(code, None, message))
        return self

    def _run(self) -> None:
        subject, bench, built = self.candidate.subject, self.candidate.bench, self.candidate.built
        assert built is not None and built.plan is not None
        verdict = self._race(built.plan, tolerance_of(built.model))
        if verdict is None:
            return
        if wider := allowing_for_tf32(verdict, subject, bench):
            verdict = self._race(built.plan, wider)
            self.notes.append(wider.reason)
        assert verdict is not None
        if not verdict:
            self._trace(verdict, subject.feeds, "")
        elif self._corners_are_right(built.plan, verdict.tolerance):
            self._set_beside_baseline()

    def _race(self, plan: Path, tolerance: Tolerance) -> Comparison | None:
        """The engine's worst comparison, if there is a reference."""
        from labkit.check import on_gpu  # It loads torch.

        subject = self.candidate.subject
        timings, absent = self.candidate.bench.worker.call(
            on_gpu.race, plan, subject.feeds, subject.reference, tolerance, _pickled(subject)
        )
        entries = timings.contenders.items()
        self.timings = [_row(name, self.gpu, t.clocks, t.objection) for name, t in entries]
        self.timings += [_row(name, self.gpu, reason=reason) for name, reason in absent.items()]
        self.notes, self.gaps = list(timings.warnings), [_NO_GRAPH] * ("engine + graph" in absent)
        self.comparisons = {
            name: timing.comparison
            for name, timing in entries
            if "engine" in name and timing.comparison is not None
        }
        return on_gpu.worst(list(self.comparisons.values())) if self.comparisons else None

    def _corners_are_right(self, plan: Path, tolerance: Tolerance) -> bool:
        from labkit.check import on_gpu

        subject, bench = self.candidate.subject, self.candidate.bench
        for end, feeds in subject.corners():
            try:
                reference = Reference.of(subject.model, feeds, bench)
            except RunError as error:
                self.gaps.append(f"The {end} shapes: ONNX Runtime failed on them ({error}).")
                continue
            if reference.with_nan:
                self.gaps.append(f"The {end} shapes: the reference has NaN there.")
                continue
            found = bench.worker.call(on_gpu.judge_engine, plan, feeds, reference, tolerance)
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
                if "engine" in row["name"] and row["end_to_end_ms"]:
                    row["speedup"] = best["end_to_end_ms"] / row["end_to_end_ms"]
                    row["over"] = best["name"]

    def _baselines(self) -> list[Row]:
        return [row for row in self.timings if "engine" not in row["name"] and row["end_to_end_ms"]]

    def _trace(self, verdict: Comparison, feeds: Feeds, where: str) -> None:
        candidate = self.candidate
        assert candidate.mended is not None
        precision, subject = candidate.halving.precision, candidate.subject
        tracer = Tracer(
            candidate.mended, subject, candidate.bench, precision, candidate.keep, feeds
        )
        boundary = tracer.bisect(verdict)
        message = f"The engine is wrong{where}: {verdict.problem}."
        if boundary.node is not None:
            message += f" It first goes wrong at this {boundary.node.op_type}. {growth(boundary)}"
        self.findings.append(finding("engine-mismatch", boundary.node, message))
        self.timings = [
            _row(row["name"], self.gpu, reason="the engine is wrong") for row in self.timings
        ]

    def _time_onnx_runtime(self) -> None:
        subject, bench = self.candidate.subject, self.candidate.bench
        graph = runnable(subject.model)
        types = {v.name: v.dtype.numpy() for v in graph.graph.inputs if v.dtype}
        feeds = {name: array.astype(types[name]) for name, array in subject.feeds.items()}
        try:
            with bench.written(graph) as path:
                times, on_cpu, count = bench.worker.call(time_session, path, feeds)
        except RunError as error:
            self.timings.append(_row("ONNX Runtime", None, reason=str(error)))
            return
        partly = f", with {on_cpu} of {count} nodes on the CPU" if on_cpu else ""
        device = "CPU" if on_cpu == count else f"{self.gpu}{partly}"
        reason = "in fp32, from NumPy arrays, and timed end to end only"
        self.timings.append(_row("ONNX Runtime", device, {"end_to_end": Stats.of(times)}, reason))


def _pickled(subject: Subject) -> bytes | None:
    """None for an ONNX file, and for a model that cannot leave this process."""
    if subject.torch is not None:
        with suppress(Exception):
            return cloudpickle.dumps(subject.torch)
    return None


def _row(
    name: str, device: str | None, clocks: Mapping[Clock, Stats] = {}, reason: str | None = None
) -> Row:
    row: Row = {"name": name, "device": device}
    for clock in ("gpu", "end_to_end"):
        stats = clocks.get(clock)
        row |= {f"{clock}_ms": stats and stats.median, f"{clock}_spread_ms": stats and stats.spread}
    return row | {"speedup": None, "over": None, "reason": reason}
