"""A GlobalLpPool with an odd `p`. TensorRT leaves out the absolute value, so signs cancel.

The repair writes the norm out.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    odd = is_standard(node, "GlobalLpPool") and node.attributes.get_int("p", 2) % 2
    return "TensorRT sums this GlobalLpPool's powers with their signs." if odd else None


def _norm(node: ir.Node, x: Term) -> Term:
    p = node.attributes["p"].as_int()
    powers = x.apply("Abs").apply("Pow", p)
    return powers.along("ReduceSum", *range(2, len(x.shape))).apply("Pow", 1 / p)


rule = Rule(
    code="global-lp-pool",
    stage="miscomputed",
    match=match,
    formula=_norm,
    opset=13,
    fix="Use the repaired model, or build with labkit.build_engine, which rewrites it.",
    example="""g (float[1,2,4,4] x) => (float[1,2,1,1] y) <float half = {0.5}>
        { signed = Sub(x, half)  y = GlobalLpPool<p=1>(signed) }""",
)
