"""A Trilu without `upper`, which ONNX takes for the upper triangle and TensorRT for the lower.

The repair writes the attribute out.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = "This Trilu leaves out `upper`, and TensorRT then gives the lower triangle."
    return message if is_standard(node, "Trilu") and "upper" not in node.attributes else None


def _upper(node: ir.Node, x: Term, k: Term | None = None) -> Term:
    return x.apply("Trilu", *filter(None, [k]), upper=1)


rule = Rule(
    code="trilu-default",
    stage="miscomputed",
    match=match,
    formula=_upper,
    opset=14,
    fix="Set upper=1 on the node, or build with labkit.build_engine, which does.",
    example="g (float[2,4,4] x) => (float[2,4,4] y) { y = Trilu(x) }",
)
