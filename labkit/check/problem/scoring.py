"""The right outputs for every sample, and how a graph or an engine scores against them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from labkit.base.comparing import TOLERANCES, Comparison, Tolerance
from labkit.base.metrics import FUNCTIONS, Gate, Score, spelled
from labkit.base.records.stored import Row
from labkit.check.problem.data.data_set import DataSet, progress
from labkit.check.problem.reference import Judged
from labkit.check.problem.workdir import Feeds, Run
from labkit.errors import RunError, UsageError, listed
from labkit.graph.analysis import depends_on_data
from labkit.graph.precision.casts import FP32

MOST_CALIBRATED, MOST_RANKED, FEW = 100, 16, 100
# An engine rounds in other places than its simulation does, so one sample's error may be this much
# larger. Past the second figure an nRMSE could no longer tell a broken engine.
SPREAD, MOST_EXCUSED = 2, 0.3
_USUAL = [TOLERANCES[kind].nrmse for kind in ("tf32", "fp16", "bf16")]
_PEAK = "labkit.peak."


@dataclass
class Target:
    """`chosen` is false if the gates are only the usual nRMSE. `fixed` are inputs of noise."""

    data: DataSet
    gates: list[Gate]
    chosen: bool
    fixed: Feeds
    has_original: bool
    """Whether the right outputs are those of the model that --reference names."""
    calibrated: list[int] = field(default_factory=list)
    judged: list[int] = field(default_factory=list)
    peaks: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Each activation's largest finite magnitude, and the sample that has it."""

    def feeds(self, index: int) -> Feeds:
        return self.fixed | self.data.read(index)

    def outputs(self, run: Run, indices: list[int], doing: str) -> Iterator[tuple[int, Feeds]]:
        for index in progress(indices, doing):
            try:
                yield index, run(self.feeds(index))
            except RunError as error:
                raise type(error)(f"on {self.data.names[index]}: {error}") from error

    def compute_references(self, run: Run, *, store: bool = True) -> None:
        """Store the outputs as the right ones, and note any peaks that `with_peaks` has added."""
        try:
            for index, outputs in self.outputs(run, list(range(len(self.data))), "reference"):
                for key in [key for key in outputs if key.startswith(_PEAK)]:
                    name, peak = key.removeprefix(_PEAK), float(outputs.pop(key))
                    if self.peaks.get(name, (0, 0))[0] < peak < math.inf:
                        self.peaks[name] = peak, index
                if store and any(np.isnan(a).any() for a in outputs.values()):
                    raise RunError(f"on {self.data.names[index]}: it gives NaN, even in fp32")
                if store:
                    self.data.write(index, "expected", outputs)
        except RunError as error:
            raise UsageError(f"the model does not run {error}") from error

    def score(
        self, run: Run, again: Callable[[Feeds, float], Judged | None] | None = None
    ) -> list[Score]:
        """`again` judges a sample that misses an nRMSE once more, allowing for near-ties."""
        scores = [Score(gate) for gate in self.gates]
        for index, actual in self.outputs(run, self.judged, "scoring"):
            expected = self.data.read(index, "expected")
            second: dict[float, Judged | None] = {}
            for score in scores:
                gate = score.gate
                values, fault, error = gate.measure(actual, expected)
                if fault and again and gate.metric == "nrmse" and not score.fault:
                    if gate.limit not in second:
                        second[gate.limit] = again(self.feeds(index), gate.limit)
                    if (judged := second[gate.limit]) is not None:
                        found = judged.comparison.outputs[gate.output]
                        values, fault = np.array([found.nrmse or 0]), found.problem
                score.add(self.data.names[index], values, fault, error)
        return scores

    def harm(self, run: Run) -> float:
        """An error that moves smoothly, unlike a count of flips, on a few of the samples."""
        few, errors = self.judged[:: math.ceil(len(self.judged) / MOST_RANKED)], []
        for index, actual in self.outputs(run, few, "ranking"):
            expected = self.data.read(index, "expected")
            for gate in self.gates:
                want = expected[gate.output]
                if gate.metric == "top1":
                    gate = replace(gate, metric="kl" if want.dtype.kind == "f" else "nrmse")
                elif gate.metric not in FUNCTIONS:
                    gate = replace(gate, metric="nrmse", function=None)
                values, _, (error, weight) = gate.measure(actual, expected)
                if not (weight and gate.metric == "nrmse"):
                    error = abs(values.mean() - (gate.metric == "cosine")) if values.size else 1
                errors.append(error if want.size else 0)
        return float(np.mean(errors))

    def allowing(self, wrong: Judged, run: Callable[[], Run]) -> Tolerance | None:
        """A wider nRMSE, if the user's own metric is met where the usual one is not."""
        found = wrong.comparison
        if not self.chosen or found.intermittent:
            return None
        # No metric is measured at other sizes, so there only a stated nRMSE excuses anything.
        stated = {gate.output: gate.limit for gate in self.gates if gate.metric == "nrmse"}
        for name, each in found.outputs.items():
            most = stated.get(name, 0) if wrong.sample.kind else MOST_EXCUSED
            if each.problem and (each.least_tolerance is None or each.least_tolerance > most):
                return None
        wider = self.widened(found.tolerance, [found])
        return None if wider == found.tolerance or problem_of(self.score(run())) else wider

    def widened(self, usual: Tolerance, comparisons: list[Comparison]) -> Tolerance:
        """With room for each output's own error, as far as its gate excuses that."""
        limits = {}
        for name in comparisons[0].outputs:
            error = max(each.outputs[name].least_tolerance or 0 for each in comparisons)
            gates = [gate for gate in self.gates if gate.output == name]
            most = min([SPREAD * MOST_EXCUSED, *map(_most_for_one_run, gates)])
            limits[name] = max(usual.of(name), min(SPREAD * error, most))
        if not (wider := [name for name, limit in limits.items() if limit > usual.of(name)]):
            return usual
        reason = (
            f"The metric is met, so single runs of {listed(wider)} are held to {SPREAD} times the "
            f"error that was seen: an nRMSE of up to {max(map(limits.__getitem__, wider)):.2g}, "
            "which still tells a broken engine."
        )
        return usual.with_limits(limits, reason)


def _most_for_one_run(gate: Gate) -> float:
    """No metric excuses an output that is held to the usual nRMSE of 16 or 32 bits."""
    if gate.metric != "nrmse":
        return SPREAD * gate.cap
    return gate.limit if gate.limit in _USUAL else SPREAD * gate.limit


def split(count: int, *, halves: bool) -> tuple[list[int], list[int]]:
    """The samples to calibrate on, evenly spread, and the others. `halves` follow a lone batch."""
    if halves or count == 1:
        return ([1], [2]) if halves else ([0], [0])
    step = max(2, math.ceil(count / MOST_CALIBRATED))
    return list(range(0, count, step)), [index for index in range(count) if index % step]


def with_peaks(model: ir.Model) -> ir.Model:
    """A copy that also gives the largest magnitude of each activation."""
    graph = (copy := model.clone()).graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    for value in values:
        if value.type == ir.TensorType(FP32) and value.name and depends_on_data(value):
            peak = ir.val(_PEAK + value.name, FP32)
            size = ir.node("Abs", [value], outputs=[ir.val(f"{peak.name}.abs", FP32)])
            graph.extend(
                [size, ir.node("ReduceMax", size.outputs, {"keepdims": 0}, outputs=[peak])]
            )
            graph.outputs.append(peak)
    return copy


def problem_of(scores: list[Score]) -> str | None:
    return next(filter(None, (score.problem for score in scores)), None)


def score_rows(what_ran: str, scores: list[Score]) -> list[Row]:
    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return [
        {"name": what_ran, "output": s.gate.output, "metric": s.gate.metric}
        | {"value": finite(s.value), "limit": s.gate.limit, "at_least": s.gate.at_least}
        | {"perfect": finite(s.gate.perfect), "samples": s.samples, "predictions": s.count}
        | {"worst": finite(s.worst), "worst_sample": s.worst_sample, "problem": s.problem}
        | ({} if s.gate.axis is None else {"axis": s.gate.axis})
        for s in scores
    ]


def doubt(score: Score) -> str | None:
    """How little a pass proves, where the samples are few or the margin is thin."""
    gate, count, bounds = score.gate, score.samples, score.bounds()
    samples = f"{count:,} {'samples' if count > 1 else 'sample'}"
    if not score.count and gate.metric != "nrmse":
        return (
            f"Any {gate.metric} of {gate.output!r}: on these samples there is nothing to compare."
        )
    if bounds and not gate.allows(bounds[0]):
        return (
            f"That {gate.metric} holds on other inputs. {samples}, with {score.count:,} "
            "predictions, prove little: at 95% confidence it may be "
            f"{spelled(gate.metric, bounds[0])}."
        )
    if max(count, score.count) < FEW:
        return (
            f"Rare inputs. A pass on {samples} proves little: at 95% confidence, "
            f"{1 - 0.05 ** (1 / count):.0%} of such inputs may still be worse than any of them."
        )
    return None
