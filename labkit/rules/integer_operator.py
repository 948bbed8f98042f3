"""What `quantize_dynamic` writes, DynamicQuantizeLinear, MatMulInteger and ConvInteger, and also
QLinearMatMul and QLinearConv.

The repair does the same arithmetic in floats, scaled by a power of two so that fp16 holds the sums.
In fp32 they are exact up to 2^24.
"""

import onnx_ir as ir

from labkit.graph.dequantize import in_floats, is_integer_operator
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = f"TensorRT has no {node.op_type}, which is quantisation as a CPU does it."
    return message if is_integer_operator(node) else None


rule = Rule(
    code="integer-operator",
    match=match,
    repair=in_floats,
    fix="The repaired model does the same arithmetic in floats, so it is slower and less accurate "
    "than the model that it was quantised from. That float model is the better start.",
    example="""g (float[4,2] x) => (float[4,2] y) <int8[2,2] w = {3, -50, 20, 7}> {
        codes, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(codes, w, zero)
        floats = Cast<to=1>(sums)  y = Mul(floats, scale) }""",
)
