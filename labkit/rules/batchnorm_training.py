"""A batch norm that was exported in training mode, and so uses each batch's own statistics."""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "BatchNormalization"):
        return None
    training = node.attributes.get_int("training_mode") or len(node.outputs) > 1
    return (
        "This BatchNormalization is in training mode, which TensorRT lacks." if training else None
    )


rule = Rule(
    code="batchnorm-training",
    match=match,
    fix="Call model.eval() before the export. Clearing the flag in the file is no repair, as the "
    "running statistics give other results.",
    example="""g (float[4,2,8] x) => (float[4,2,8] y) <float[2] one = {1, 1}>
        { y, mean, var = BatchNormalization<training_mode=1>(x, one, one, one, one) }""",
)
