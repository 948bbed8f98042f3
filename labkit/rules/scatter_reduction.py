"""A ScatterND or ScatterElements that adds or multiplies, where the plain one overwrites."""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.rules.rule import IN_TORCH, Rule


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "ScatterND", "ScatterElements"):
        return None
    reduction = node.attributes.get_string("reduction", "none")
    message = f"This {node.op_type} reduces by {reduction}, which TensorRT lacks."
    return None if reduction == "none" else message


rule = Rule(
    code="scatter-reduction",
    match=match,
    fix=f"Write the sum as a product with a one-hot matrix. {IN_TORCH}",
    example="""g (float[4] x, float[2] more) => (float[4] y) <int64[2,1] at = {1, 1}>
        { y = ScatterND<reduction="add">(x, at, more) }""",
)
