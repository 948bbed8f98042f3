"""What a stage of the check gives, and how a rule turns what it saw into a finding."""

import re
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from labkit.base.advice import for_the_caller
from labkit.base.records.check import Finding
from labkit.base.source_lines import frames_in, own_line
from labkit.graph.rules.registry import explain
from labkit.graph.rules.rule import Failure, Stage

_WRAPPER = re.compile(r"'labkit\.(?:check|engine)\.")


@dataclass(kw_only=True)
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What could not be checked, and why."""

    def add_once(self, findings: list[Finding]) -> None:
        """Add those of a kind that is new. One fault shows at many sizes, and is told once."""
        for found in findings:
            if all(found.code != known.code for known in self.findings):
                self.findings.append(found)


def findings_of(stage: Stage, evidence: object, node: ir.Node | None) -> list[Finding]:
    """The finding of the first rule that matches, if any does."""
    if isinstance(evidence, Failure) and node is not None:
        evidence = replace(evidence, op_type=node.op_type)
    if (matched := explain(stage, evidence)) is None:
        return []
    rule, message = matched
    detail = evidence.message if isinstance(evidence, Failure) else None
    found = Finding(rule.code, None, message, for_the_caller(rule.fix), detail=detail)
    if node is None:
        return [found]
    return [replace(found, node=node.name, source=source_line(node), module=module_of(node))]


def module_of(node: ir.Node) -> str | None:
    """The torch module that the node came from, such as blocks.0.qkv, if the exporter tells."""
    scopes = re.findall(r"'(.*?)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    wrappers = _WRAPPER.findall(node.metadata_props.get("pkg.torch.onnx.class_hierarchy", ""))
    return ".".join("".join(scopes[-2:-1]).split(".")[len(wrappers) :]) or None


def source_line(node: ir.Node) -> str | None:
    stack = node.metadata_props.get("pkg.torch.onnx.stack_trace") or node.doc_string
    return own_line(frames_in(stack or ""))
