"""Stage 3: which nodes have to stay in fp32, and why. It is found out on the CPU."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.check.bisection import Boundary, first_wrong
from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.reference import Reference, runnable
from labkit.errors import PrecisionError, RunError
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
from labkit.graph.precision.casts import FP32, HALVES, cast_before
from labkit.graph.precision.convert import LARGEST, always_fp32, convert_to_half, position_inputs
from labkit.graph.precision.overflow import overflows
from labkit.graph.precision.widen import narrow_nodes, widen
from labkit.measure.parity import Comparison
from labkit.numerics import Tolerance, tolerance_for
from labkit.rules.rule import Difference

MOST_ROUNDS = 12
# The mean of squares that overflow may just fit. It would not on slightly louder inputs.
HEADROOM = 4
# An error that grows by less than this at the node where it passes the tolerance has crept up.
JUMP = 3
# As a bound, infinity does what a huge number did.
_BOUNDS = {"Clip", "Max", "Min", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def lowered(model: ir.Model, precision: str, keep: Collection[str]) -> ir.Model:
    """A copy in `precision` with the nodes in `keep` in fp32, even those written in 16 bits."""
    copy = model.clone()
    if narrow := narrow_nodes(copy) & set(keep):
        widen(copy, narrow)
    if precision in HALVES:
        with suppress(PrecisionError):  # Nothing was left to convert.
            convert_to_half(copy, precision, node_names(copy) & set(keep))
    return copy


def kept_in_parts(model: ir.Model, keep: Collection[str]) -> set[str]:
    """What to keep in a part of the graph, which alone does not show what is a coordinate."""
    return {*keep, *(always_fp32(model) - narrow_nodes(model))}


def tolerance_of(model: ir.Model) -> Tolerance:
    return tolerance_for(coarsest_arithmetic(model) or "tf32")


def growth(boundary: Boundary[Comparison]) -> str:
    """How the error stands on either side of the node."""
    before, after = boundary.trials.get(boundary.good), boundary.trials[boundary.bad]
    assert after is not None
    if before is None:
        return f"After it, {after.problem}.{boundary.doubt}"
    crept = 0 < (after.nrmse or 0) < JUMP * (before.nrmse or 0)
    return (
        f"Before it, nRMSE is {before.nrmse or 0:.2g}. After it, {after.problem}.{boundary.doubt}"
        + (" So small errors add up, and this node is only where they become too many." * crept)
    )


@dataclass
class PrecisionCheck(Outcome):
    """`comparison` is of the graph with `keep` in fp32 and every other result rounded."""

    tested: ModelUnderTest
    precision: str
    keep: set[str] = field(default_factory=set)
    comparison: Comparison | None = None

    def run(self) -> "PrecisionCheck":
        model, reference = self.tested.model, self.tested.reference
        if self.precision not in HALVES and not narrow_floats(model):
            return self
        reference = None if reference is None or reference.with_nan else reference
        try:
            self._find_overflows(reference)
            if reference is not None:
                self._find_losses(reference)
                self._try_rounded_positions(reference)
        except RunError as error:
            self.gaps.append(f"16-bit rounding on the CPU: {error}")
        return self

    def rounded(
        self, graph: ir.Model, reference: Reference, tolerance: Tolerance | None = None
    ) -> Comparison:
        found = self.tested.workdir.run(runnable(graph, rounding=True), self.tested.feeds)
        return reference.judge(found.outputs, tolerance or tolerance_of(graph))

    def _find_overflows(self, reference: Reference | None) -> None:
        model, written = self.tested.model, narrow_nodes(self.tested.model)
        exempt = always_fp32(model) | written
        # A graph that is already fp16 may overflow on purpose, as a mask does. The result tells.
        suffers = False
        if reference is not None and ir.DataType.FLOAT16 in narrow_floats(model):
            suffers = not self.rounded(model, reference)
        seen = reference.seen if reference else {}
        inputs = "generated inputs" if self.tested.generated else "inputs"
        for overflow in overflows(model, seen, HEADROOM):
            names = {node.name or "" for node in overflow.nodes}
            at_risk = {node.name for node in overflow.nodes if not _harmless(node, seen)}
            converted = self.precision == "fp16" and bool(at_risk - exempt)
            as_written = suffers and names & written
            if self.precision == "fp16" or as_written:
                self.keep |= names if as_written else names - written
            if converted or as_written:
                found = replace(overflow, inputs=inputs)
                self.findings += findings_of("overflow", found, next(iter(overflow.nodes)))

    def _find_losses(self, reference: Reference) -> None:
        """While rounding fails the tolerance, keep the node where it does, then its sources."""
        model, reach = self.tested.model, dict[ir.Node, int]()
        for round_ in range(MOST_ROUNDS + 1):
            graph = lowered(model, self.precision, self.keep)
            if not narrow_floats(graph):
                self.comparison = None
                return
            self.comparison = self.rounded(graph, reference)
            if self.comparison or round_ == MOST_ROUNDS:
                return
            boundary = self._bisect(self.comparison)
            node = boundary.node
            # A loss beside a node that is already kept is the same one, moving on.
            if not self.findings or (node and self.keep.isdisjoint(_with_sources(node, 1))):
                problem, kind = self.comparison.problem, coarsest_arithmetic(graph) or ""
                loss = Difference(problem, node, kind, growth=growth(boundary))
                self.findings += findings_of("rounded graph", loss, node)
            if node is None:
                return
            reach[node] = 3 * reach.get(node, 0) + 1
            self.keep |= _with_sources(node, reach[node] - 1)

    def _bisect(self, whole: Comparison) -> Boundary[Comparison]:
        tested, keep = self.tested, kept_in_parts(self.tested.model, self.keep)

        def judge(part: ir.Model) -> Comparison | None:
            try:
                reference = Reference.of(part, tested.feeds, tested.workdir)
                return self.rounded(lowered(part, self.precision, keep), reference, whole.tolerance)
            except RunError:
                return None

        return first_wrong(tested.model, whole, judge)

    def _try_rounded_positions(self, reference: Reference) -> None:
        """labkit never rounds coordinates. It is a finding if doing so would show."""
        if self.precision not in HALVES:
            return
        graph, readers = self.tested.model.clone(), list[ir.Node]()
        fixed = set(graph.graph) - set(variable_nodes(graph))  # Arithmetic on sizes, for one.
        for node in list(graph.graph.all_nodes()):
            for value in position_inputs(node):
                variable = constant(value) is None and value.producer() not in fixed
                if variable or node.op_type == "GridSample":
                    narrow = cast_before(node, value, HALVES[self.precision])
                    slot = node.inputs.index(value)
                    node.replace_input_with(slot, cast_before(node, narrow, FP32))
                    readers.append(node)
        passes.NameFixPass()(graph)
        if readers and (problem := self.rounded(graph, reference).problem):
            loss = Difference(problem, readers[0], self.precision)
            self.findings += findings_of("rounded positions", loss, readers[0])


def _harmless(node: ir.Node, seen: Mapping[str, Activation]) -> bool:
    """Whether a huge value is only a bound here, or a choice that is never taken."""
    result = seen.get(node.outputs[0].name or "")
    passed_over = node.op_type == "Where" and result is not None and result.peak <= LARGEST
    return passed_over or node.op_type in _BOUNDS


def _with_sources(node: ir.Node, depth: int) -> set[str]:
    found = level = {node}
    for _ in range(depth):
        level = {source for n in level for v in reads(n) if (source := v.producer())} - found
        found = found | level
    return {each.name or "" for owner in found for each in (owner, *inner_nodes(owner))}
