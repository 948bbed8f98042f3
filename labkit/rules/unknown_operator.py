"""An operator from outside ONNX, for which TensorRT has no plugin."""

import onnx
import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.rules.rule import OUTSIDE_TENSORRT, Rule


def match(node: ir.Node) -> str | None:
    if is_standard(node) and onnx.defs.has(node.op_type):
        return None
    return f"{node.op_type} of the domain {node.domain!r} is not an ONNX operator."


rule = Rule(
    code="unknown-operator",
    match=match,
    fix=f"Write it with other operators, or supply a plugin. {OUTSIDE_TENSORRT}",
    example="g (float[4] x) => (float[4] y) { y = local.Mine(x) }",
)
