"""The engine on the GPU: held to the reference, and then timed or searched for its fault."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import onnx_ir as ir

from labkit.check.bench import Bench, Feeds
from labkit.check.bisection import Boundary, first_wrong
from labkit.check.findings import Finding, finding
from labkit.check.halving import growth, lowered, tolerance_of
from labkit.check.reference import Reference, runnable
from labkit.check.refusals import Inquiry
from labkit.check.repairs import Candidate
from labkit.check.subject import Subject
from labkit.check.worker import CrashError
from labkit.errors import LabkitError, RunError
from labkit.graph.half import never_halved
from labkit.graph.widen import narrow_nodes
from labkit.measure.parity import Comparison
from labkit.measure.timings import Clock, Stats, Timings
from labkit.onnx_runtime import time_session

Row = dict[str, Any]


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
            crashed = isinstance(error, CrashError)
            code = "tensorrt-crashed" if crashed else "engine-failed"
            message = (
                f"The engine builds, but {'running it' if crashed else 'does not run:'} {error}"
            )
            self.findings.append(finding(code, None, message))
        return self

    def _run(self) -> None:
        from labkit.check import on_gpu  # It loads torch.

        subject, bench, built = self.candidate.subject, self.candidate.bench, self.candidate.built
        assert built is not None and built.plan is not None
        tolerance, feeds = tolerance_of(built.model), subject.feeds
        timings, absent = bench.worker.call(
            on_gpu.race, built.plan, feeds, subject.reference, tolerance, _pickled(subject)
        )
        self._record(timings, absent)
        if "engine + graph" in absent:
            self.gaps.append(
                "The engine under a CUDA graph: it cannot be captured, as happens with a branch "
                "or a loop that depends on the data."
            )
        if subject.reference is None:
            return
        ours = {name: t.comparison for name, t in timings.contenders.items() if "engine" in name}
        self.comparisons |= {name: found for name, found in ours.items() if found is not None}
        verdict, where = on_gpu.worst(list(self.comparisons.values())), ""
        for end, corner in subject.corners() if verdict else ():
            try:
                reference = Reference.of(subject.model, corner, bench)
            except RunError as error:
                self.gaps.append(f"The {end} shapes: ONNX Runtime failed on them ({error}).")
                continue
            found = bench.worker.call(on_gpu.judge_engine, built.plan, corner, reference, tolerance)
            self.comparisons[f"engine, {end} shapes"] = found
            if verdict and not found:
                verdict, feeds, where = found, corner, f" at the {end} shapes"
        if not verdict:
            self._trace(verdict, feeds, where)
            return
        if not self._baselines():
            self._time_onnx_runtime()
        if best := min(self._baselines(), key=lambda row: row["end_to_end_ms"], default=None):
            for row in self.timings:
                if row["name"] in ours:
                    row |= {
                        "speedup": best["end_to_end_ms"] / row["end_to_end_ms"],
                        "over": best["name"],
                    }

    def _baselines(self) -> list[Row]:
        return [row for row in self.timings if "engine" not in row["name"] and row["end_to_end_ms"]]

    def _trace(self, verdict: Comparison, feeds: Feeds, where: str) -> None:
        candidate = self.candidate
        assert candidate.mended is not None
        precision, subject = candidate.halving.precision, candidate.subject
        judge = engine_judge(
            candidate.mended, subject, candidate.bench, precision, candidate.keep, feeds
        )
        boundary: Boundary[Comparison] = first_wrong(candidate.mended, verdict, judge)
        message = f"The engine is wrong{where}: {verdict.problem}."
        if boundary.node is not None:
            message += f" It first goes wrong at this {boundary.node.op_type}. {growth(boundary)}"
        self.findings.append(finding("engine-mismatch", boundary.node, message))
        self.timings = [
            _row(row["name"], self.gpu, reason="the engine is wrong") for row in self.timings
        ]

    def _record(self, timings: Timings, absent: dict[str, str]) -> None:
        for name, timing in timings.contenders.items():
            self.timings.append(_row(name, self.gpu, timing.clocks, reason=timing.objection))
        self.timings += [_row(name, self.gpu, reason=reason) for name, reason in absent.items()]
        self.notes += timings.warnings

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


def engine_judge(
    model: ir.Model, subject: Subject, bench: Bench, precision: str, keep: set[str], feeds: Feeds
) -> Callable[[ir.Model], Comparison | None]:
    """A function that builds a beginning of `model` like the whole, and judges its engine."""
    from labkit.check import on_gpu

    keep = keep | (never_halved(model) - narrow_nodes(model))  # A part cannot tell coordinates.
    tolerance = tolerance_of(lowered(model, precision, keep))

    def judge(part: ir.Model) -> Comparison | None:
        plan = bench.new_path(".plan")
        try:
            reference = Reference.of(part, feeds, bench)
            graph = lowered(part, precision, keep)
            if Inquiry(graph, subject, bench).ask(graph, subject.profile, plan).refusals:
                return None
            return bench.worker.call(on_gpu.judge_engine, plan, feeds, reference, tolerance)
        except LabkitError:
            bench.worker.stop()
            return None
        finally:
            plan.unlink(missing_ok=True)

    return judge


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
