"""An engine that is off: is it only TF32, and if not, at which node does it begin?"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from labkit.check.bench import Bench, Feeds
from labkit.check.bisection import Boundary, first_wrong
from labkit.check.halving import kept_in_parts, lowered
from labkit.check.reference import Reference, runnable
from labkit.check.refusals import Inquiry
from labkit.check.subject import Subject
from labkit.errors import LabkitError
from labkit.graph.truncation import with_operands_cut
from labkit.measure.parity import Comparison
from labkit.numerics import TOLERANCES, Tolerance

# Past this, TF32 spoils the model whatever the reason, and the user has to know.
_MOST_ALLOWED = 3e-2


def allowing_for_tf32(verdict: Comparison, subject: Subject, bench: Bench) -> Tolerance | None:
    """A wider tolerance, if kernels that cut their operands would explain this failed verdict."""
    usual, reference = TOLERANCES["tf32"], subject.reference
    if verdict or verdict.intermittent or verdict.tolerance != usual or reference is None:
        return None
    cut = bench.survey(with_operands_cut(runnable(subject.model)), subject.feeds)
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
    """Builds beginnings of `model` as the whole is built, and runs them on `feeds`."""

    model: ir.Model
    subject: Subject
    bench: Bench
    precision: str
    keep: Collection[str]
    feeds: Feeds

    def __post_init__(self) -> None:
        self.keep = kept_in_parts(self.model, self.keep)

    def bisect(self, whole: Comparison) -> Boundary[Comparison]:
        return first_wrong(self.model, whole, lambda part: self.judge(part, whole.tolerance))

    def judge(self, part: ir.Model, tolerance: Tolerance) -> Comparison | None:
        """None if the part gives no engine that runs."""
        from labkit.check import on_gpu  # It loads torch.

        bench, plan = self.bench, self.bench.new_path(".plan")
        try:
            reference = Reference.of(part, self.feeds, bench)
            graph = lowered(part, self.precision, self.keep)
            if Inquiry(graph, self.subject, bench).ask(graph, self.subject.profile, plan).refusals:
                return None
            return bench.worker.call(on_gpu.judge_engine, plan, self.feeds, reference, tolerance)
        except LabkitError:
            bench.worker.stop()
            return None
        finally:
            plan.unlink(missing_ok=True)
