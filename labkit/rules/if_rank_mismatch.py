"""An If whose branches differ in rank, as torch writes for `squeeze` on a dynamic axis.

It builds at one fixed shape, so it is no finding if `--shapes` fixes that axis.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard, subgraphs
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    branches = subgraphs(node) if is_standard(node, "If") else []
    for pair in zip(*(branch.outputs for branch in branches), strict=False):
        if len(ranks := sorted({len(v.shape) for v in pair if v.shape is not None})) > 1:
            return f"If has branches of rank {ranks[0]} and {ranks[1]}."
    return None


rule = Rule(
    code="if-rank-mismatch",
    match=match,
    fix="Give both branches one rank. torch writes such an If for squeeze(dim) on a dynamic axis: "
    "index or reshape in its place, or fix that axis with --shapes.",
    example="""g (float[n,4] x) => (float[4] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        rows = Shape<end=1>(x)
        single = Equal(rows, one)
        y = If(single) <then_branch = a () => (float[4] p) { p = Squeeze(x, zero) },
                        else_branch = b () => (float[n,4] q) { q = Identity(x) }>
    }""",
)
