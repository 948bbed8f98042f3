"""An engine that is off: is it only TF32, and if not, at which node does it begin?"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from labkit.check.bisection import Boundary, first_wrong
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import kept_in_parts, lowered, tolerance_of
from labkit.check.reference import Reference, runnable
from labkit.check.refusals import Inquiry
from labkit.check.workdir import Feeds
from labkit.errors import LabkitError, UsageError
from labkit.graph.analysis import variable_nodes
from labkit.graph.precision.tf32 import with_operands_cut
from labkit.measure.parity import Comparison
from labkit.numerics import TOLERANCES, Tolerance
from labkit.records.stored import Row

# Past this, TF32 spoils the model whatever the reason, and the user has to know.
_MOST_ALLOWED = 3e-2
# By name, so that only the worker loads torch.
JUDGE_ENGINE = "labkit.check.gpu_worker:judge_engine"


def allowing_for_tf32(verdict: Comparison, tested: ModelUnderTest) -> Tolerance | None:
    """A wider tolerance, if kernels that cut their operands would explain this failed verdict."""
    usual, reference = TOLERANCES["tf32"], tested.reference
    if verdict or verdict.intermittent or verdict.tolerance != usual or reference is None:
        return None
    cut = tested.workdir.run(with_operands_cut(runnable(tested.model)), tested.feeds)
    error = reference.judge(cut.outputs, usual).nrmse
    if error is None or not usual.nrmse / 2 < error < _MOST_ALLOWED:
        return None
    reason = (
        f"TF32 kernels may cut their operands short, which alone gives this model an nRMSE of "
        f"{error:.2g} on the CPU. The tolerance is raised by that."
    )
    return Tolerance(usual.nrmse + error, reason)


@dataclass
class Tracer:
    """Builds prefixes of `model` as the whole is built, and runs them on `feeds`."""

    model: ir.Model
    tested: ModelUnderTest
    precision: str
    keep: Collection[str]
    feeds: Feeds

    def __post_init__(self) -> None:
        self.keep = kept_in_parts(self.model, self.keep)

    def bisect(self, whole: Comparison) -> Boundary[Comparison]:
        return first_wrong(self.model, whole, lambda part: self.judge(part, whole.tolerance))

    def judge(self, part: ir.Model, tolerance: Tolerance) -> Comparison | None:
        """None if the part gives no engine that runs."""
        workdir, plan = self.tested.workdir, self.tested.workdir.new_path(".plan")
        try:
            reference = Reference.of(part, self.feeds, workdir)
            graph = lowered(part, self.precision, self.keep)
            if Inquiry(graph, self.tested).ask(graph, self.tested.profile, plan).refusals:
                return None
            return workdir.worker.call(JUDGE_ENGINE, plan, self.feeds, reference, tolerance)
        except LabkitError:
            workdir.worker.stop()
            return None
        finally:
            plan.unlink(missing_ok=True)


def trace_as_written(tested: ModelUnderTest, precision: str, keep: Collection[str]) -> list[Row]:
    """Each prefix that was tried: only the whole graph, if that is right."""
    model, nodes = tested.model, variable_nodes(tested.model)
    tracer = Tracer(model, tested, precision, keep, tested.feeds)
    whole = tracer.judge(model, tolerance_of(lowered(model, precision, keep)))
    if whole is not None and (wider := allowing_for_tf32(whole, tested)):
        whole = tracer.judge(model, wider)
    if whole is None:
        raise UsageError("cannot trace a fault: the graph as written gives no engine that runs")
    boundary = None if whole else tracer.bisect(whole)
    return [
        {"nodes": count, "last": nodes[count - 1].name, "nrmse": found.nrmse}
        | {"passed": found.passed, "first_wrong": boundary is not None and count == boundary.bad}
        for count, found in (boundary.trials if boundary else {len(nodes): whole}).items()
        if found is not None
    ]
