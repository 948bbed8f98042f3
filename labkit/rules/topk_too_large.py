"""A TopK of over 3840 values. It parses, and then fails to build."""

import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.rules.rule import IN_TORCH, Rule

MOST = 3840


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "TopK") or (k := _count(node)) <= MOST:
        return None
    return f"TopK asks for {k} values, and TensorRT gives {MOST} at most."


def _count(node: ir.Node) -> int:
    given = node.inputs[1] if len(node.inputs) > 1 else None
    if given is not None and (tensor := constant(given)) is not None:
        return int(tensor.numpy().max(initial=0))
    shape, axis = node.outputs[0].shape, node.attributes.get_int("axis", -1)
    return size if shape and isinstance(size := shape[axis], int) else 0


rule = Rule(
    code="topk-too-large",
    match=match,
    fix=f"Ask for {MOST} values or fewer. {IN_TORCH}",
    example="g (float[1,5000] x) => (float[1,4000] y) <int64[1] k = {4000}> { y, i = TopK(x, k) }",
)
