"""Scoring one variant of the graph to ship: with its rounding simulated, or as an engine."""

from contextlib import suppress

import onnx_ir as ir

from labkit.check.lowering import lowered
from labkit.check.reference import Reference, Sample, runnable
from labkit.check.refusals import Inquiry
from labkit.check.repair import Candidate
from labkit.check.target.scoring import Target
from labkit.check.ties import Judged, has_choices
from labkit.check.tracing import Tracer, engine_runner
from labkit.check.workdir import Feeds
from labkit.errors import LabkitError, UsageError
from labkit.metrics import Score
from labkit.numerics import Tolerance
from labkit.rules.rule import Failure


def score_variant(
    graph: ir.Model, candidate: Candidate, target: Target, *, engine: bool
) -> list[Score]:
    """A variant that does not build or run misses every gate, and another can still be tried."""
    tested, analysis = candidate.tested, candidate.in_16_bits
    tracer = Tracer(graph, tested, analysis.precision, candidate.keep)
    if graph is candidate.repaired and candidate.built:
        narrow, folder = candidate.built.model, candidate.built.folder if engine else None
    else:
        narrow = lowered(graph, analysis.precision, tracer.keep)
        folder = Inquiry(narrow, tested).run(whole=True).folder if engine else None

    def again(feeds: Feeds, limit: float) -> Judged | None:
        with suppress(LabkitError):
            sample = Sample(feeds, Reference.of(tested.model, feeds, tested.workdir))
            if folder:
                return tracer.hold(folder, narrow, tested.model, sample, Tolerance(limit, ""))
            return analysis.rounded(narrow, sample, Tolerance(limit, ""))
        return None

    fault, ties = "the engine does not build", has_choices(tested.model) and not target.has_original
    try:
        if folder:
            return target.score(engine_runner(folder, tested.workdir), again if ties else None)
        if not engine:
            run = tested.workdir.runner(runnable(narrow, rounding=True))
            return target.score(run, again if ties else None)
    except UsageError:  # From the user's own metric.
        raise
    except LabkitError as error:
        tested.workdir.worker.stop()  # CUDA does not recover from some errors.
        fault = Failure("run", None, str(error)).sentence("it does not run")
    return [Score(gate, worst_sample="every sample", fault=fault) for gate in target.gates]
