"""Stage 3: what TensorRT refuses or misreads in the graph as written."""

from dataclasses import dataclass

import onnx_ir as ir

from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.original import Original
from labkit.check.refusals import Inquiry
from labkit.check.tracing import computes_rightly
from labkit.graph.marks import OUTSIDE, mark, marked, nodes_inside
from labkit.records.check import Finding
from labkit.rules.registry import RULES
from labkit.rules.repairing import apply_rule

_HANGS = "recurrent-hang"


@dataclass
class AsWritten(Outcome):
    """`inquiry` is None where there is no TensorRT to ask. `findings` include the original's."""

    tested: ModelUnderTest
    original: Original
    inquiry: Inquiry | None = None

    def run(self, no_tensorrt: str | None, *, on_gpu: bool) -> "AsWritten":
        nodes = list(self.tested.model.graph.all_nodes())
        self.findings = [found for node in nodes for found in findings_of("graph", node, node)]
        wrong, doubts = self._miscomputed(nodes_inside(self.tested.model), on_gpu)
        if no_tensorrt:
            self.findings += [found for n in nodes for found in findings_of("refusal", n, n)]
            self.gaps = [f"The parser and the builder, so traps are unconfirmed: {no_tensorrt}."]
        else:
            self.inquiry = self._ask(self._safe_to_build(wrong))
            explained = {found.node for found in self.findings}
            self.findings += [f for f in self.inquiry.findings.values() if f.node not in explained]
            self.gaps = list(self.inquiry.gaps)
        explained = {found.node for found in self.findings if found.node}
        self.findings += [found for found in wrong if found.node not in explained]
        self.findings += [f for f in self.original.findings if f.node not in explained]
        if self.inquiry:
            self.add_once(self.inquiry.inconsistencies())
        self.notes, self.gaps = self.original.notes, self.gaps + doubts + self.original.gaps
        order = {node.name: index for index, node in enumerate(nodes)}
        self.findings.sort(key=lambda found: order.get(found.node, -1))
        return self

    def _ask(self, model: ir.Model) -> Inquiry:
        """About sizes that depend on the data, TensorRT is asked once, and not node by node."""
        sized = self.tested.data_sized
        if sized and self.tested.reference and not marked(model.graph, OUTSIDE):
            mark(around := model.clone(), OUTSIDE, sized)
            if not (inquiry := Inquiry(around, self.tested).run(whole=False)).builds_as_one():
                first = next(node for node in model.graph if node.name == sized[0])
                self.findings += findings_of("data-sized", first, first)
                return inquiry
        return Inquiry(model, self.tested).run(whole=False)

    def _miscomputed(self, nodes: list[ir.Node], on_gpu: bool) -> tuple[list[Finding], list[str]]:
        """The findings, and what only a GPU could confirm of them."""
        wrong = [found for node in nodes for found in findings_of("miscomputed", node, node)]
        codes = dict.fromkeys(found.code for found in wrong)
        if not on_gpu:
            return wrong, [
                f"Whether this TensorRT has the fault {c}, as RTX 1.4 has." for c in codes
            ]
        # build_engine refuses what has no rewrite, so that is a finding whatever the GPU gives.
        workdir = self.tested.workdir
        live = {c for c in codes if not (RULES[c].rewrites and computes_rightly(RULES[c], workdir))}
        return [found for found in wrong if found.code in live], []

    def _safe_to_build(self, wrong: list[Finding]) -> ir.Model:
        """The graph, with the nodes rewritten on which the builder would hang."""
        if not (names := {found.node for found in wrong if found.code == _HANGS}):
            return self.tested.model
        model = self.tested.model.clone()
        apply_rule(RULES[_HANGS], model, [n for n in model.graph.all_nodes() if n.name in names])
        return model
