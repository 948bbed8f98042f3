"""What ONNX Runtime's optimiser writes: its attentions, layer norms and Gelus, FusedMatMul,
FusedGemm and FusedConv.

The repair spells out every one of them in standard operators, at opset 18 or later. It declines
attention with rotary embeddings, a mask of four axes, or a past in a shared buffer.
"""

import onnx_ir as ir

from labkit.graph.fused import is_fused, unfuse
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = f"This {node.op_type} is ONNX Runtime's own fused operator, which TensorRT lacks."
    return message if is_fused(node) else None


rule = Rule(
    code="fused-operator",
    match=match,
    repair=unfuse,
    opset=1,  # The repair converts the graph itself, since ONNX's converter needs help with it.
    fix="Use the repaired model, or the one from before ONNX Runtime optimised it. TensorRT does "
    "its own fusing.",
    example="g (float[2,8] x, float[8] b) => (float[2,8] y) { y = com.microsoft.BiasGelu(x, b) }",
)
