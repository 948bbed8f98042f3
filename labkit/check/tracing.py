"""An engine that is off: is it only TF32 or a near-tie, and if not, at which node does it begin?"""

import math
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from labkit.check.bisection import Boundary, first_wrong
from labkit.check.lowering import kept_in_parts, lowered, tolerance_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.opening import open_model
from labkit.check.parts import ask_in_parts
from labkit.check.reference import Reference, Sample, runnable
from labkit.check.ties import Judged, allowing_for_ties
from labkit.check.workdir import Feeds, Run, Workdir
from labkit.errors import LabkitError, UsageError
from labkit.graph.analysis import variable_nodes
from labkit.graph.precision.tf32 import with_operands_cut
from labkit.measure.parity import Comparison
from labkit.numerics import TOLERANCES, Tolerance
from labkit.records.stored import Row
from labkit.rules.rule import Rule

# Past this, TF32 spoils the model whatever the reason, and the user has to know.
_MOST_ALLOWED = 3e-2
_SECONDS_FOR_AN_EXAMPLE = 40  # One of the faults is a hang.
# By name, so that only the worker loads torch.
_JUDGE, RUN = "labkit.check.gpu_worker:judge_engine", "labkit.check.gpu_worker:run_engine"


def allowing_for_tf32(
    verdict: Comparison, model: ir.Model, sample: Sample, workdir: Workdir
) -> Tolerance | None:
    """A wider tolerance, if kernels that cut their operands would explain this failed verdict."""
    usual = TOLERANCES["tf32"]
    if verdict or verdict.intermittent or verdict.tolerance != usual:
        return None
    cut = workdir.run(with_operands_cut(runnable(model)), sample.feeds)
    error = sample.reference.judge(cut.outputs, usual).nrmse
    if error is None or not usual.nrmse / 2 < error < _MOST_ALLOWED:
        return None
    reason = (
        f"TF32 kernels may cut their operands short, which alone gives this model an nRMSE of "
        f"{error:.2g} on the CPU. The tolerance is raised by that."
    )
    return Tolerance(usual.nrmse + error, reason)


@dataclass
class Tracer:
    """Holds engines to the reference, and builds prefixes of `model` as the whole is built."""

    model: ir.Model
    tested: ModelUnderTest
    precision: str
    keep: Collection[str]

    def __post_init__(self) -> None:
        self.keep = kept_in_parts(self.model, self.keep)

    def hold(
        self,
        folder: Path,
        graph: ir.Model,
        original: ir.Model,
        sample: Sample,
        tolerance: Tolerance | None = None,
        judge: Callable[[Reference, Tolerance], Comparison] | None = None,
    ) -> Judged:
        """The engine of `graph` against `original`. A `tolerance` that is given is never raised."""
        workdir = self.tested.workdir
        compare = judge or partial(workdir.worker.call, _JUDGE, folder, sample.feeds)

        def run(variant: ir.Model) -> Feeds | None:
            with self._built(variant) as other:
                return workdir.worker.call(RUN, other, sample.feeds) if other else None

        def within(limit: Tolerance) -> Judged:
            return allowing_for_ties(
                lambda x: compare(x, limit), sample, original, graph, run, workdir
            )

        judged = within(tolerance or tolerance_of(graph))
        wider = not tolerance and allowing_for_tf32(judged.comparison, original, sample, workdir)
        return within(wider) if wider else judged

    def bisect(
        self, whole: Judged, good: int = 0, deadline: float = math.inf
    ) -> Boundary[Comparison]:
        feeds, tolerance = whole.sample.feeds, whole.comparison.tolerance

        def judge(part: ir.Model) -> Comparison | None:
            judged = (
                self.judge_part(part, feeds, tolerance) if time.monotonic() < deadline else None
            )
            return None if judged is None else judged.comparison

        return first_wrong(self.model, whole.comparison, judge, good)

    def judge_part(
        self, part: ir.Model, feeds: Feeds, tolerance: Tolerance | None
    ) -> Judged | None:
        """Against the part's own reference."""
        with suppress(LabkitError):
            sample = Sample(feeds, Reference.of(part, feeds, self.tested.workdir))
            return self.judge(part, sample, tolerance, part)
        return None

    def judge(
        self, graph: ir.Model, sample: Sample, tolerance: Tolerance | None, original: ir.Model
    ) -> Judged | None:
        """None if the graph gives no engine that runs."""
        try:
            with self._built(graph := lowered(graph, self.precision, self.keep)) as folder:
                return self.hold(folder, graph, original, sample, tolerance) if folder else None
        except LabkitError:
            self.tested.workdir.worker.stop()
            return None

    @contextmanager
    def _built(self, graph: ir.Model) -> Iterator[Path | None]:
        folder = self.tested.workdir.new_folder()
        try:
            refused = ask_in_parts(graph, self.tested, self.tested.profile, folder).refusals
            yield None if refused else folder
        finally:
            shutil.rmtree(folder)


def engine_runner(folder: Path, workdir: Workdir) -> Run:
    """For many samples, so it does not wait for the best kernels at each new shape."""
    return lambda feeds: workdir.worker.call(RUN, folder, feeds, False)


def computes_rightly(rule: Rule, workdir: Workdir) -> bool:
    """Whether this TensorRT is seen to get the rule's own example right, and so lacks its fault."""
    onnx.save(rule.example_graph(), file := workdir.new_path(".onnx"))
    usual, workdir.worker.timeout = workdir.worker.timeout, _SECONDS_FOR_AN_EXAMPLE
    try:
        tested = open_model(file, None, None, workdir)
        return bool(
            Tracer(tested.model, tested, "fp32", ()).judge_part(tested.model, tested.feeds, None)
        )
    finally:
        workdir.worker.timeout = usual


def trace_as_written(tested: ModelUnderTest, precision: str, keep: Collection[str]) -> list[Row]:
    """Each prefix that was tried: only the whole graph, if that is right."""
    tracer, nodes = Tracer(tested.model, tested, precision, keep), variable_nodes(tested.model)
    if (judged := tracer.judge_part(tested.model, tested.feeds, None)) is None:
        raise UsageError("cannot trace a fault: the graph as written gives no engine that runs")
    whole, boundary = judged.comparison, None if judged else tracer.bisect(judged)
    return [
        {"nodes": count, "last": nodes[count - 1].name, "nrmse": found.nrmse}
        | {"passed": found.passed, "first_wrong": boundary is not None and count == boundary.bad}
        for count, found in (boundary.trials if boundary else {len(nodes): whole}).items()
        if found is not None
    ]
