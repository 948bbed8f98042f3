"""What 16 bits would do to a graph, found on the CPU: which nodes have to stay in fp32, and why."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from labkit.check.bench import Bench, Feeds
from labkit.check.bisection import Boundary, first_wrong
from labkit.check.findings import Finding, finding
from labkit.check.reference import Reference, runnable
from labkit.check.subject import Subject
from labkit.errors import PrecisionError, RunError
from labkit.graph.analysis import coarsest_arithmetic, constant, narrow_floats, subgraphs
from labkit.graph.excerpts import variable_nodes
from labkit.graph.half import HALVES, LARGEST, convert_to_half, never_halved, position_inputs
from labkit.graph.overflow import Overflow, overflows
from labkit.graph.partition import reads
from labkit.graph.survey import Seen
from labkit.graph.widen import FP32, cast_node, narrow_nodes, widen
from labkit.measure.parity import Comparison
from labkit.numerics import Tolerance, tolerance_for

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
        names = {node.name or "" for node in copy.graph.all_nodes()}
        with suppress(PrecisionError):  # Nothing was left to convert.
            convert_to_half(copy, precision, names & set(keep))
    return copy


def kept_in_parts(model: ir.Model, keep: Collection[str]) -> set[str]:
    """What to keep in a part of the graph, which alone does not show what is a coordinate."""
    return {*keep, *(never_halved(model) - narrow_nodes(model))}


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
class Halving:
    """`comparison` is of the graph with `keep` in fp32 and every other result rounded."""

    subject: Subject
    bench: Bench
    precision: str
    keep: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    comparison: Comparison | None = None
    gaps: list[str] = field(default_factory=list)

    def run(self) -> "Halving":
        model, reference = self.subject.model, self.subject.reference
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

    def rounded(self, graph: ir.Model, reference: Reference, feeds: Feeds) -> Comparison:
        found = self.bench.survey(runnable(graph, rounding=True), feeds)
        return reference.judge(found.outputs, tolerance_of(graph))

    def _find_overflows(self, reference: Reference | None) -> None:
        model, written = self.subject.model, narrow_nodes(self.subject.model)
        exempt = never_halved(model) | written
        # A graph that is already fp16 may overflow on purpose, as a mask does. The result tells.
        suffers = False
        if reference is not None and ir.DataType.FLOAT16 in narrow_floats(model):
            suffers = not self.rounded(model, reference, self.subject.feeds)
        seen = reference.seen if reference else {}
        for overflow in overflows(model, seen, HEADROOM):
            names = {node.name or "" for node in overflow.nodes}
            at_risk = {node.name for node in overflow.nodes if not _harmless(node, seen)}
            converted = self.precision == "fp16" and bool(at_risk - exempt)
            as_written = suffers and names & written
            if self.precision == "fp16" or as_written:
                self.keep |= names if as_written else names - written
            if converted or as_written:
                self.findings.append(self._describe(overflow))

    def _describe(self, overflow: Overflow) -> Finding:
        first, count = next(iter(overflow.nodes)), len(overflow.nodes)
        inputs = "generated inputs" if self.subject.generated else "inputs"
        if overflow.is_constant:
            code, what = "fp16-constant-overflow", f"The constant {overflow.origin.name!r} reaches"
        else:
            code, what = "fp16-overflow", f"On these {inputs}, {overflow.origin.name!r} reaches"
        message = (
            f"{what} {overflow.peak:.3g}, and fp16 ends at {LARGEST:.0f}. Large values pass "
            f"through {count} node{'s' * (count > 1)}, from this {first.op_type} on."
        )
        return finding(code, first, message)

    def _find_losses(self, reference: Reference) -> None:
        """While rounding alone spoils the result, keep the node where it does, then its sources."""
        model, feeds, reach = self.subject.model, self.subject.feeds, dict[ir.Node, int]()
        for round_ in range(MOST_ROUNDS + 1):
            graph = lowered(model, self.precision, self.keep)
            if not narrow_floats(graph):
                self.comparison = None
                return
            self.comparison = self.rounded(graph, reference, feeds)
            if self.comparison or round_ == MOST_ROUNDS:
                return
            boundary = first_wrong(model, self.comparison, self._judge_part(tolerance_of(graph)))
            node = boundary.node
            # A loss beside a node that is already kept is the same one, moving on.
            if not self.findings or (node and self.keep.isdisjoint(_with_sources(node, 1))):
                where = f" from this {node.op_type} on" if node else ""
                message = f"Rounding spoils the result{where}. {growth(boundary)}"
                self.findings.append(finding("precision-loss", node, message))
            if node is None:
                return
            reach[node] = 3 * reach.get(node, 0) + 1
            self.keep |= _with_sources(node, reach[node] - 1)

    def _judge_part(self, tolerance: Tolerance) -> Callable[[ir.Model], Comparison | None]:
        feeds, keep = self.subject.feeds, kept_in_parts(self.subject.model, self.keep)

        def judge(part: ir.Model) -> Comparison | None:
            try:
                graph = runnable(lowered(part, self.precision, keep), rounding=True)
                outputs = self.bench.survey(graph, feeds).outputs
                return Reference.of(part, feeds, self.bench).judge(outputs, tolerance)
            except RunError:
                return None

        return judge

    def _try_rounded_positions(self, reference: Reference) -> None:
        """labkit never rounds coordinates. It is a finding if doing so would show."""
        if self.precision not in HALVES:
            return
        graph, readers = self.subject.model.clone(), list[ir.Node]()
        fixed = set(graph.graph) - set(variable_nodes(graph))  # Arithmetic on sizes, for one.
        for node in list(graph.graph.all_nodes()):
            for value in position_inputs(node):
                variable = constant(value) is None and value.producer() not in fixed
                if variable or node.op_type == "GridSample":
                    narrow = cast_node(value, HALVES[self.precision])
                    wide = cast_node(narrow.outputs[0], FP32)
                    for index, cast in enumerate((narrow, wide)):
                        cast.name = cast.outputs[0].name = f"{cast.name}_{len(readers)}_{index}"
                    node.prepend([narrow, wide])
                    node.replace_input_with(node.inputs.index(value), wide.outputs[0])
                    readers.append(node)
        if readers and not (found := self.rounded(graph, reference, self.subject.feeds)):
            message = (
                f"This {readers[0].op_type} reads positions. If the graph's positions are rounded "
                f"to {self.precision}, the result is wrong ({found.problem})."
            )
            self.findings.append(finding("coordinates-rounded", readers[0], message))


def _harmless(node: ir.Node, seen: Mapping[str, Seen]) -> bool:
    """Whether a huge value is only a bound here, or a choice that is never taken."""
    result = seen.get(node.outputs[0].name or "")
    passed_over = node.op_type == "Where" and result is not None and result.peak <= LARGEST
    return passed_over or node.op_type in _BOUNDS


def _with_sources(node: ir.Node, depth: int) -> set[str]:
    found = level = {node}
    for _ in range(depth):
        level = {source for n in level for v in reads(n) if (source := v.producer())} - found
        found = found | level
    inner = (each for owner in found for body in subgraphs(owner) for each in body.all_nodes())
    return {each.name or "" for each in (*found, *inner)}
