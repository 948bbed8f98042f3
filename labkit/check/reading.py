"""The first step of a check: what is wrong with the graph as written."""

from dataclasses import dataclass, field

import onnx_ir as ir

from labkit.check.bench import Bench
from labkit.check.findings import Finding, finding
from labkit.check.halving import tolerance_of
from labkit.check.reference import Reference
from labkit.check.refusals import Inquiry
from labkit.check.subject import Subject
from labkit.check.traps import certain_traps, trap_at
from labkit.graph.partition import reads


@dataclass
class Reading:
    """`inquiry` is None where there is no TensorRT to ask."""

    subject: Subject
    bench: Bench
    inquiry: Inquiry | None = None
    findings: list[Finding] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def run(self, no_tensorrt: str | None) -> "Reading":
        model = self.subject.model
        self.findings = certain_traps(model)
        if no_tensorrt:
            self.findings += filter(None, map(trap_at, model.graph.all_nodes()))
            self.gaps.append(
                f"The parser and the builder, so traps are unconfirmed: {no_tensorrt}."
            )
        else:
            self.inquiry = Inquiry(model, self.subject, self.bench).run(whole=False)
            explained = {
                found.node for found in self.findings if found.code == "data-dependent-shape"
            }
            self.findings += [f for f in self.inquiry.findings.values() if f.node not in explained]
            self.gaps += self.inquiry.gaps
        if (reference := self.subject.reference) is not None:
            self._look_at(reference)
        order = {node.name: index for index, node in enumerate(model.graph.all_nodes())}
        self.findings.sort(key=lambda found: order.get(found.node, -1))
        return self

    def _look_at(self, reference: Reference) -> None:
        subject = self.subject
        if names := reference.with_nan:
            node = _first_nan(subject.model, names[0], reference)
            if not any(node and found.node == node.name for found in self.findings):
                inputs = "every kind of generated input" if subject.generated else "these inputs"
                message = f"Even in fp32 on the CPU, {names[0]!r} has NaN on {inputs}."
                message += f" It arises at this {node.op_type}." if node else ""
                self.findings.append(finding("non-finite-output", node, message))
        elif subject.torch is not None:
            answer = dict(zip(reference.outputs, subject.torch.answer(subject.feeds), strict=True))
            if not (found := reference.judge(answer, tolerance_of(subject.model))):
                message = f"The export does not give what the torch model gives: {found.problem}."
                self.findings.append(finding("export-mismatch", None, message))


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
