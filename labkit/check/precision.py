"""Stage 4: which nodes have to stay in fp32, and why. It is found out on the CPU."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.check.bisection import Boundary, first_wrong
from labkit.check.findings import Outcome, findings_of
from labkit.check.lowering import kept_in_parts, lowered, tolerance_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.reference import Reference, Sample, runnable
from labkit.check.ties import Judged, allowing_for_ties
from labkit.check.workdir import Feeds
from labkit.errors import RunError
from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import (
    coarsest_arithmetic,
    constant,
    inner_nodes,
    narrow_floats,
    node_names,
    reads,
    variable_nodes,
)
from labkit.graph.marks import OUTSIDE, marked
from labkit.graph.partition import alternate
from labkit.graph.precision.casts import FP32, HALVES, cast_before
from labkit.graph.precision.convert import LARGEST, always_fp32, position_inputs
from labkit.graph.precision.overflow import Overflow, overflows
from labkit.graph.precision.widen import narrow_nodes
from labkit.measure.parity import Comparison
from labkit.numerics import Tolerance
from labkit.rules.rule import Difference, Stage

FP64 = ir.DataType.DOUBLE
MOST_ROUNDS = 12
# The mean of squares that overflow may just fit. It would not on slightly louder inputs.
HEADROOM = 4
# An error that grows by less than this at the node where it passes the tolerance has crept up.
JUMP = 3
# As a bound, infinity does what a huge number did.
_BOUNDS = {"Clip", "Max", "Min", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def crept(boundary: Boundary[Comparison]) -> bool:
    """Whether the error was already most of the way to the tolerance before the node."""
    before, after = boundary.trials.get(boundary.good), boundary.trials[boundary.bad]
    return (
        before is not None
        and after is not None
        and 0 < (after.nrmse or 0) < JUMP * (before.nrmse or 0)
    )


def growth(boundary: Boundary[Comparison]) -> str:
    """How the error stands on either side of the node."""
    before, after = boundary.trials.get(boundary.good), boundary.trials[boundary.bad]
    assert after is not None
    if before is None:
        return f"After it, {after.problem}.{boundary.doubt}"
    return (
        f"Before it, nRMSE is {before.nrmse or 0:.2g}. After it, {after.problem}.{boundary.doubt}"
        + (
            " So small errors add up, and this node is only where they become too many."
            * crept(boundary)
        )
    )


@dataclass
class PrecisionCheck(Outcome):
    """`rounding` has, for each sample, the graph with `keep` in fp32 and all else rounded."""

    tested: ModelUnderTest
    precision: str
    samples: list[Sample]
    keep: set[str] = field(default_factory=set)
    rounding: list[Judged] = field(default_factory=list)
    deadline: float = math.inf
    """When its search has to end, on the monotonic clock."""
    tolerance: Tolerance | None = None
    """In place of the usual one, where the user's metric is met at a larger nRMSE."""

    def run(self) -> "PrecisionCheck":
        try:
            self._try_fp64_as_fp32()
            if self.precision in HALVES or narrow_floats(self.tested.model):
                self._find_overflows()
                self._find_losses()
                self._try_rounded_positions()
        except RunError as error:
            self.gaps.append(f"Rounding on the CPU: {error}")
        return self

    @cached_property
    def seen(self) -> dict[str, Activation]:
        """Each value at the size at which it is largest."""
        seen: dict[str, Activation] = {}
        for sample in self.samples:
            own = sample.reference.seen.items()
            seen |= {name: a for name, a in own if name not in seen or a.peak > seen[name].peak}
        for name, (peak, _) in self.tested.target.peaks.items() if self.tested.target else ():
            if name in seen and peak > seen[name].peak:
                seen[name] = replace(seen[name], peak=peak)
        return seen

    def rounded(
        self,
        graph: ir.Model,
        sample: Sample,
        tolerance: Tolerance | None = None,
        original: ir.Model | None = None,
    ) -> Judged:
        """`graph` on the CPU with each result rounded. `original` is the model, or a part of it."""
        workdir = self.tested.workdir

        def run(variant: ir.Model) -> Feeds:
            values, outside = dict(sample.feeds), marked(variant.graph, OUTSIDE)
            for _, part in alternate(variant, outside) if outside else [(False, variant)]:
                values |= workdir.run(runnable(part, rounding=True), values).outputs
            return values

        limit = tolerance or self.tolerance or tolerance_of(graph)
        judge = partial(Reference.judge, outputs=run(graph), precision=limit)
        return allowing_for_ties(judge, sample, original or self.tested.model, graph, run, workdir)

    def _first_failure(self, graph: ir.Model) -> Judged | None:
        return next((each for s in self.samples if not (each := self.rounded(graph, s))), None)

    def _find_overflows(self) -> None:
        model, written, seen = self.tested.model, narrow_nodes(self.tested.model), self.seen
        exempt = always_fp32(model) | written
        found = overflows(model, seen, HEADROOM)
        # A graph that is already fp16 may overflow on purpose, as a mask does. The result tells.
        in_fp16 = ir.DataType.FLOAT16 in narrow_floats(model)
        suffers = bool(found) and in_fp16 and self._first_failure(model) is not None
        inputs = "generated inputs" if self.tested.generated else "inputs"
        for overflow in found:
            names = {node.name or "" for node in overflow.nodes}
            at_risk = {node.name for node in overflow.nodes if not _harmless(node, seen)}
            converted = self.precision == "fp16" and bool(at_risk - exempt)
            as_written = suffers and names & written
            if self.precision == "fp16" or as_written:
                self.keep |= names if as_written else names - written
            if converted or as_written:
                told = replace(self._at_first_size(overflow, inputs), converted=not as_written)
                self.findings += findings_of("overflow", told, next(iter(overflow.nodes)))

    def _at_first_size(self, overflow: Overflow, inputs: str) -> Overflow:
        """As it is on the inputs as they came, unless it takes another size to bring it out."""
        for sample in self.samples:
            own = sample.reference.seen.get(overflow.origin.name or "")
            if own and own.peak > LARGEST:
                return replace(overflow, peak=own.peak, inputs=f"{inputs}{sample.where}")
        return replace(overflow, inputs=inputs)

    def _find_losses(self) -> None:
        """While rounding fails the tolerance, keep the node where it does, then its sources."""
        model, reach, rounds = self.tested.model, dict[ir.Node, int](), 0
        while len(self.rounding) < len(self.samples):
            graph, sample = (
                lowered(model, self.precision, self.keep),
                self.samples[len(self.rounding)],
            )
            if not narrow_floats(graph):
                self.rounding = []
                return
            if (judged := self.rounded(graph, sample)) or (rounds := rounds + 1) > MOST_ROUNDS:
                self.rounding.append(judged)
                continue
            run = partial(self.tested.workdir.runner, runnable(graph, rounding=True))
            if rounds == 1 and (target := self.tested.target):
                self.tolerance = target.allowing(judged, run) or self.tolerance
                if self.tolerance:
                    continue
            if self.findings and time.monotonic() > self.deadline:
                self.keep = node_names(model)
                self.notes.append("The time budget ran out, so all stays in fp32.")
                continue
            boundary = self._bisect(judged.comparison, sample)
            node = boundary.node
            # A loss beside a node that is already kept is the same one, moving on.
            if not self.findings or (node and self.keep.isdisjoint(with_sources(node, 1))):
                problem, kind = judged.comparison.problem, coarsest_arithmetic(graph) or ""
                loss = Difference(problem, node, kind, sample.where, growth(boundary))
                self.findings += findings_of("rounded graph", loss, node)
            if node is None:
                return
            if crept(boundary) and self._keep_the_first(boundary, sample):
                continue
            reach[node] = 3 * reach.get(node, 0) + 1
            self.keep |= with_sources(node, reach[node] - 1)

    def _keep_the_first(self, boundary: Boundary[Comparison], sample: Sample) -> bool:
        """Whether that is enough. Where small errors add up, an early one has grown the most."""
        model, names = self.tested.model, [node.name or "" for node in boundary.nodes]
        count = max(1, boundary.bad // 8)
        while (count := 2 * count) < len(names) and time.monotonic() < self.deadline:
            graph = lowered(model, self.precision, keep := {*self.keep, *names[:count]})
            found = self.rounded(graph, sample).comparison if narrow_floats(graph) else None
            if found and (found.nrmse or 0) < found.tolerance.nrmse / 2:  # An engine has more.
                self.keep = keep
                return True
        self.keep |= set(names[: boundary.bad])  # Then a later node has a fault of its own.
        return False

    def _bisect(self, whole: Comparison, sample: Sample) -> Boundary[Comparison]:
        tested, keep = self.tested, kept_in_parts(self.tested.model, self.keep)

        def judge(part: ir.Model) -> Comparison | None:
            try:
                own = Sample(sample.feeds, Reference.of(part, sample.feeds, tested.workdir))
                graph = lowered(part, self.precision, keep)
                return self.rounded(graph, own, whole.tolerance, part).comparison
            except RunError:
                return None

        return first_wrong(tested.model, whole, judge)

    def _try_rounded_positions(self) -> None:
        """labkit never rounds coordinates. It is a finding if doing so would show."""
        if self.precision not in HALVES:
            return
        graph = self.tested.model.clone()
        fixed = set(graph.graph) - set(variable_nodes(graph))  # Arithmetic on sizes, for one.
        places = [
            (node, value)
            for node in graph.graph.all_nodes()
            for value in position_inputs(node)
            if node.op_type == "GridSample"
            or (constant(value) is None and value.producer() not in fixed)
        ]
        self._try_rounding("rounded positions", graph, places, HALVES[self.precision])

    def _try_fp64_as_fp32(self) -> None:
        graph = self.tested.model.clone()
        reading = ((node, value) for node in graph.graph.all_nodes() for value in node.inputs)
        places = [(node, v) for node, v in reading if v and v.type == ir.TensorType(FP64)]
        if places:
            self.notes.append(
                f"The graph has fp64 inside, first at node {places[0][0].name!r}. TensorRT has no "
                "fp64, and runs it as fp32."
            )
        self._try_rounding("fp64", graph, places, FP32)

    def _try_rounding(
        self, stage: Stage, graph: ir.Model, places: list[tuple[ir.Node, ir.Value]], to: ir.DataType
    ) -> None:
        """A finding, if the result is wrong once each of these nodes reads its value rounded."""
        for node, value in places:
            back = cast_before(node, cast_before(node, value, to), value.dtype or FP32)
            node.replace_input_with(node.inputs.index(value), back)
        passes.NameFixPass()(graph)
        if places and (failure := self._first_failure(graph)) is not None:
            node, where = places[0][0], failure.sample.where
            loss = Difference(failure.comparison.problem, node, self.precision, where)
            self.findings += findings_of(stage, loss, node)


def _harmless(node: ir.Node, seen: Mapping[str, Activation]) -> bool:
    """Whether a huge value is only a bound here, or a choice that is never taken."""
    result = seen.get(node.outputs[0].name or "")
    passed_over = node.op_type == "Where" and result is not None and result.peak <= LARGEST
    return passed_over or node.op_type in _BOUNDS


def with_sources(node: ir.Node, depth: int) -> set[str]:
    found = level = {node}
    for _ in range(depth):
        level = {source for n in level for v in reads(n) if (source := v.producer())} - found
        found = found | level
    return {each.name or "" for owner in found for each in (owner, *inner_nodes(owner))}
