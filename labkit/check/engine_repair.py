"""Putting right an engine that is wrong although its graph is right.

Bisection finds where the error passes the tolerance. If it jumps there, and a change to that node
alone cures it, a kernel is wrong. Otherwise rounding has added up, and more has to be in fp32.
"""

import math
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from labkit.check.bisection import Boundary
from labkit.check.findings import Outcome, findings_of
from labkit.check.lowering import lowered
from labkit.check.precision import JUMP, crept, growth, with_sources
from labkit.check.repair import Candidate
from labkit.check.ties import Judged
from labkit.check.tracing import Tracer
from labkit.errors import RewriteError, listed
from labkit.graph.analysis import variable_nodes
from labkit.graph.marks import DATA_SIZED, EXACT, OUTSIDE, UNFUSED, WIDE, mark, marked, nodes_inside
from labkit.graph.precision import split
from labkit.graph.precision.convert import fp32_nodes
from labkit.graph.simplify import raise_opset
from labkit.graph.subgraphs import prefix
from labkit.measure.parity import Comparison
from labkit.rules.rule import Difference, Stage

_CHANGES = {
    UNFUSED: "Made outputs of these nodes, so that TensorRT does not fuse them: {}.",
    EXACT: "Split these products in three, so that TF32 loses nothing: {}.",
}


@dataclass
class EngineRepair(Outcome):
    """It changes `candidate`, and stops searching at `deadline`, on the monotonic clock."""

    candidate: Candidate
    deadline: float
    _good: int = 0
    """So many of the first nodes are seen to be right."""
    _exact: int = 0
    _from_end: bool = False
    """So many nodes have been tried in true fp32, counted from the start or from the end."""
    _met: set[object] = field(default_factory=set)

    def run(self, wrong: Judged) -> bool:
        """Whether the candidate's engine is now right on that sample."""
        graph, found, self._good = self.candidate.repaired.clone(), wrong, 0
        if not marked(graph.graph, OUTSIDE):  # A conversion may lose the marks.
            with suppress(RewriteError):
                graph = newer if raise_opset(newer := graph.clone(), split.OPSET) else graph
        while not found and time.monotonic() < self.deadline:
            self._say(f"the engine is wrong ({found.comparison.problem}); finding where")
            boundary = self._tracer(graph).bisect(found, self._good, self.deadline)
            self._good = boundary.good
            if (better := self._cure_kernel(graph, boundary, found)) is None:
                better, again = self._cure_rounding(graph, boundary, found)
            else:
                again = self._whole(better, wrong)
            if again is None:
                break
            graph, found = better, again
        if not self.findings:
            self.findings = findings_of("engine", Difference(wrong.comparison.problem), None)
        if (right := graph if found else self._rest_outside(graph, wrong)) is not None:
            self.candidate.adopt(right)
        return right is not None

    def changes(self) -> list[str]:
        graph = self.candidate.repaired.graph
        names = {
            UNFUSED: marked(graph, UNFUSED),
            EXACT: marked(filter(split.is_product, graph), EXACT),
        }
        return [_CHANGES[kind].format(listed(each)) for kind, each in names.items() if each]

    def _cure_kernel(
        self, graph: ir.Model, boundary: Boundary[Comparison], found: Judged
    ) -> ir.Model | None:
        """The cheapest change to the node that makes the graph right up to it."""
        node, after = boundary.node, boundary.trials[boundary.bad]
        if node is None or after is None or (crept(boundary) and not after.intermittent):
            return None
        kind = node.op_type, sorted(each.op_type for each in node.predecessors())
        # A fault that comes back is taken to be in every such place, to spare a search for each.
        alike = [
            each
            for each in boundary.nodes[boundary.good :]
            if (each.op_type, sorted(p.op_type for p in each.predecessors())) == kind
        ]
        places = alike if repr(kind) in self._met else [node]
        for what, changed in self._remedies(graph, places):
            self._say(f"trying {what} at the {node.op_type} {node.name!r}")
            part, sample = prefix(changed, boundary.bad), found.sample
            if self._tracer(changed).judge_part(part, sample.feeds, found.comparison.tolerance):
                self._note("engine", boundary, found)
                self._good = boundary.bad
                self._met.add(repr(kind))
                return changed
        return None

    def _remedies(self, graph: ir.Model, places: list[ir.Node]) -> Iterator[tuple[str, ir.Model]]:
        variable = {node.name for node in variable_nodes(graph)}
        if (tf32 := self._tf32(graph)) & with_sources(places[0], 2):
            yield "true fp32 in place of TF32", _with(graph, EXACT, tf32)
        for what, kind, depth in (
            ("a cut in the fusion", UNFUSED, 2),
            ("fp32", EXACT, 1),
            ("ONNX Runtime", OUTSIDE, 0),
            ("ONNX Runtime, with its sources,", OUTSIDE, 2),
        ):
            if time.monotonic() < self.deadline:
                names = {name for node in places for name in with_sources(node, depth)}
                yield what, _with(graph, kind, names & variable)

    def _cure_rounding(
        self, graph: ir.Model, boundary: Boundary[Comparison], found: Judged
    ) -> tuple[ir.Model, Judged | None]:
        """Ever more goes to fp32, until the engine is right or another fault comes in."""
        self._good, last, in_time = 0, found, time.monotonic() < self.deadline
        while time.monotonic() < self.deadline and (step := self._next_step(graph, boundary)):
            what, kind, names = step
            self._say(f"trying {what}")
            if (again := self._whole(changed := _with(graph, kind, names), found)) is None:
                break
            before, after = last.comparison.nrmse or math.inf, again.comparison.nrmse or math.inf
            if again or again.comparison.intermittent or after > JUMP * before:
                self._note(
                    "rounded graph" if again or crept(boundary) else "engine", boundary, found
                )
                return changed, again
            if after < 0.8 * before or (kind == EXACT and (self._from_end or not self._exact)):
                graph, last = changed, again
            elif kind == EXACT:  # The first nodes are not where the error comes from.
                self._exact, self._from_end = 0, True
        if in_time:
            self._note("rounded graph" if crept(boundary) else "engine", boundary, found)
        self._good = boundary.good if last is found else 0
        return graph, None

    def _next_step(
        self, graph: ir.Model, boundary: Boundary[Comparison]
    ) -> tuple[str, str, Collection[str | None]] | None:
        """The cheapest first. An early error grows the most, so then come the first nodes."""
        nodes = variable_nodes(graph)
        if tf32 := self._tf32(graph):
            return "true fp32 in place of TF32", EXACT, tf32
        if "others" not in self._met:
            self._met.add("others")
            others = [node.name for node in nodes if not split.is_product(node)]
            return "fp32 for all but the products", WIDE, others
        if self._exact == len(nodes):
            return None
        least = len(nodes) - boundary.good if self._from_end else boundary.bad
        self._exact = count = min(max(least, self._exact * 3 // 2 + 1), len(nodes))
        end, chosen = ("last", nodes[-count:]) if self._from_end else ("first", nodes[:count])
        what = f"true fp32 for the {end} {count} of {len(nodes)} nodes"
        return what, EXACT, [node.name for node in chosen]

    def _tf32(self, graph: ir.Model) -> set[str]:
        """The products that are meant to be in fp32, which TensorRT computes in TF32."""
        tracer = self._tracer(graph)
        wide = set(fp32_nodes(lowered(graph, tracer.precision, tracer.keep)))
        products = {node.name or "" for node in nodes_inside(graph) if split.is_product(node)}
        top = {node.name for node in graph.graph}
        return (products & wide & top) - set(marked(graph.graph, EXACT))

    def _rest_outside(self, graph: ir.Model, wrong: Judged) -> ir.Model | None:
        """The best that is known: what is right so far, and the rest in ONNX Runtime."""
        nodes, good = variable_nodes(graph), self._good
        late = time.monotonic() >= self.deadline
        for count in dict.fromkeys((good, good // 2, 0)):
            self._say(f"trying all after the first {count} of {len(nodes)} nodes in ONNX Runtime")
            changed = _with(graph, OUTSIDE, [node.name for node in nodes[count:]])
            if self._whole(changed, wrong):
                self.notes += [
                    "The time budget ran out, so the nodes that were not yet seen to be right run "
                    "outside TensorRT. A larger --time-budget may bring them in."
                ] * late
                return changed
        return None

    def _whole(self, graph: ir.Model, wrong: Judged) -> Judged | None:
        original, tolerance = self.candidate.tested.model, wrong.comparison.tolerance
        return self._tracer(graph).judge(graph, wrong.sample, tolerance, original)

    def _tracer(self, graph: ir.Model) -> Tracer:
        candidate = self.candidate
        return Tracer(graph, candidate.tested, candidate.in_16_bits.precision, candidate.keep)

    def _note(self, stage: Stage, boundary: Boundary[Comparison], found: Judged) -> None:
        where = f"{' in the engine' * (stage != 'engine')}{found.sample.where}"
        wrong = Difference(found.comparison.problem, boundary.node, "", where, growth(boundary))
        precision = "TF32" if self.candidate.applied == "fp32" else self.candidate.applied
        findings = findings_of(stage, replace(wrong, precision=precision), boundary.node)
        known = {each.node for each in self.findings}
        self.findings += [f for f in findings if stage == "engine" and f.node not in known]
        self.add_once(findings)

    def _say(self, text: str) -> None:
        print(f"  {text} ({max(0, self.deadline - time.monotonic()):.0f} s left)", file=sys.stderr)


def _with(graph: ir.Model, kind: str, names: Collection[str | None]) -> ir.Model:
    mark(
        copy := graph.clone(), kind, {*names, *marked(graph.graph, DATA_SIZED) * (kind == OUTSIDE)}
    )
    return copy
