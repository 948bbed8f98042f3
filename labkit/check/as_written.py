"""Stage 3: what TensorRT refuses or misreads in the graph as written."""

from dataclasses import dataclass

from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.original import Original
from labkit.check.refusals import Inquiry
from labkit.check.tracing import computes_rightly
from labkit.rules.registry import RULES


@dataclass
class AsWritten(Outcome):
    """`inquiry` is None where there is no TensorRT to ask. `findings` include the original's."""

    tested: ModelUnderTest
    original: Original
    inquiry: Inquiry | None = None

    def run(self, no_tensorrt: str | None, *, on_gpu: bool) -> "AsWritten":
        nodes = list(self.tested.model.graph.all_nodes())
        self.findings = [found for node in nodes for found in findings_of("graph", node, node)]
        if no_tensorrt:
            self.findings += [found for n in nodes for found in findings_of("refusal", n, n)]
            self.gaps = [f"The parser and the builder, so traps are unconfirmed: {no_tensorrt}."]
        else:
            self.inquiry = Inquiry(self.tested.model, self.tested).run(whole=False)
            explained = {found.node for found in self.findings}
            self.findings += [f for f in self.inquiry.findings.values() if f.node not in explained]
            self.gaps = list(self.inquiry.gaps)
        explained = {found.node for found in self.findings if found.node}
        suspects = (node for node in nodes if node.name not in explained)
        wrong = [found for node in suspects for found in findings_of("miscomputed", node, node)]
        for code in dict.fromkeys(found.code for found in wrong):
            if not (on_gpu and computes_rightly(RULES[code], self.tested.workdir)):
                self.findings += [found for found in wrong if found.code == code]
            if not on_gpu:
                self.gaps.append(f"Whether this TensorRT has the fault {code}, as RTX 1.4 has.")
        self.findings += [f for f in self.original.findings if f.node not in explained]
        if self.inquiry:
            self.add_once(self.inquiry.inconsistencies())
        self.notes, self.gaps = self.original.notes, self.gaps + self.original.gaps
        order = {node.name: index for index, node in enumerate(nodes)}
        self.findings.sort(key=lambda found: order.get(found.node, -1))
        return self
