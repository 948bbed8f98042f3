"""A Clip whose constant min is over its max. ONNX gives max everywhere, and TensorRT gives min.

Bounds that are inputs are computed rightly. The repair is a Max and then a Min.
"""

import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.graph.expressions import Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    low, high = _bounds(node) if is_standard(node, "Clip") else (None, None)
    if low is None or high is None or low <= high:
        return None
    return f"This Clip's min, {low:g}, is over its max, {high:g}, and TensorRT then gives the min."


def _bounds(node: ir.Node) -> list[float | None]:
    """They were attributes before opset 11."""
    if len(node.inputs) < 3:
        return [node.attributes.get_float(name) for name in ("min", "max")]
    tensors = (constant(value) if value else None for value in node.inputs[1:])
    return [tensor.numpy().item() if tensor and tensor.size == 1 else None for tensor in tensors]


def _clip(node: ir.Node, x: Term, *_: Term) -> Term:
    low, high = _bounds(node)
    assert low is not None and high is not None
    return x.clamp(low, high)


rule = Rule(
    code="clip-crossed",
    stage="miscomputed",
    match=match,
    formula=_clip,
    opset=8,
    fix="The bounds are probably swapped in the model. labkit.build_engine gives what ONNX does.",
    example="g (float[8] x) => (float[8] y) <float a = {2}, float b = {1}> { y = Clip(x, a, b) }",
)
