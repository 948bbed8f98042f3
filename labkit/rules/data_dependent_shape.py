"""A size that depends on the data, as after NonZero, Unique, Compress or NonMaxSuppression, on a
TensorRT that does not build that.

TensorRT-RTX is one. The check leaves the nodes of such sizes to ONNX Runtime, and builds the rest.
"""

import onnx_ir as ir

from labkit.rules.rule import Rule


def match(node: ir.Node) -> str:
    return f"The size of this {node.op_type}'s result depends on the data, and TensorRT refuses it."


rule = Rule(
    code="data-dependent-shape",
    stage="data-sized",
    match=match,
    fix="Use the bundle. For a single engine, keep sizes fixed: use torch.where or a topk with a "
    "mask in place of nonzero, unique and boolean indexing, or do this step after the model.",
    example="g (float[4] x) => (int64[1,n] y) { y = NonZero(x) }",
)
