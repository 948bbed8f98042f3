"""A MaxPool that also gives the indices of its maxima, as torch's does with `return_indices`.

The repair compares the pixels of each window in turn, and keeps the index of the first of the
largest, as ONNX Runtime does. It takes any attributes and dynamic sizes.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.pooling import pool
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = "TensorRT's MaxPool does not give the indices of its maxima."
    return message if is_standard(node, "MaxPool") and len(node.outputs) > 1 else None


rule = Rule(
    code="max-pool-indices",
    match=match,
    formula=pool,
    fix="Use the repaired model, or leave out return_indices if nothing needs them.",
    example="""g (float[1,2,4,4] x) => (float[1,2,2,2] y, int64[1,2,2,2] at)
        { y, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }""",
)
