"""Stage 2: what is wrong with the graph as written."""

from dataclasses import dataclass

import onnx_ir as ir

from labkit.check.findings import Outcome, findings_of
from labkit.check.model_under_test import ModelUnderTest
from labkit.check.precision import tolerance_of
from labkit.check.reference import Reference
from labkit.check.refusals import Inquiry
from labkit.graph.analysis import reads
from labkit.rules.rule import Difference


@dataclass
class AsWritten(Outcome):
    """`inquiry` is None where there is no TensorRT to ask."""

    tested: ModelUnderTest
    inquiry: Inquiry | None = None

    def run(self, no_tensorrt: str | None) -> "AsWritten":
        nodes = list(self.tested.model.graph.all_nodes())
        self.findings = [found for node in nodes for found in findings_of("graph", node, node)]
        if no_tensorrt:
            self.findings += [found for n in nodes for found in findings_of("refusal", n, n)]
            self.gaps = [f"The parser and the builder, so traps are unconfirmed: {no_tensorrt}."]
        else:
            self.inquiry = Inquiry(self.tested.model, self.tested).run(whole=False)
            explained = {found.node for found in self.findings}
            self.findings += [f for f in self.inquiry.findings.values() if f.node not in explained]
            self.gaps = self.inquiry.gaps
        if (reference := self.tested.reference) is not None:
            self._look_at(reference)
        order = {node.name: index for index, node in enumerate(nodes)}
        self.findings.sort(key=lambda found: order.get(found.node, -1))
        return self

    def _look_at(self, reference: Reference) -> None:
        tested = self.tested
        if names := reference.with_nan:
            node = _first_nan(tested.model, names[0], reference)
            if not any(node and found.node == node.name for found in self.findings):
                inputs = "every kind of generated input" if tested.generated else "these inputs"
                nan = Difference(f"{names[0]!r} has NaN", node, where=inputs)
                self.findings += findings_of("reference", nan, node)
        elif tested.torch is not None:
            answer = dict(zip(reference.outputs, tested.torch.answer(tested.feeds), strict=True))
            if problem := reference.judge(answer, tolerance_of(tested.model)).problem:
                self.findings += findings_of("export", Difference(problem), None)


def _first_nan(model: ir.Model, output: str, reference: Reference) -> ir.Node | None:
    """Follow the NaN back from the output, to the node that makes it from numbers."""
    node = next(value for value in model.graph.outputs if value.name == output).producer()
    while node is not None:
        seen = ((value, reference.seen.get(value.name or "")) for value in reads(node))
        source = next((value.producer() for value, found in seen if found and found.has_nan), None)
        if source is None:
            break
        node = source
    return node
