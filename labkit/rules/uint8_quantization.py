"""QuantizeLinear to uint8 with a zero point of 0, as after a ReLU. TensorRT builds it as int8.

The repair is that of `zero-point`: the same arithmetic in floats.
"""

import onnx_ir as ir

from labkit.graph.analysis import constant
from labkit.graph.dequantize import UINT8, code_type, in_floats
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if node.op_type != "QuantizeLinear" or code_type(node) != UINT8:
        return None
    zeros = (constant(value) for value in node.inputs[2:] if value)
    if any(zero is None or zero.numpy().any() for zero in zeros):
        return None  # That is refused.
    return "TensorRT quantises to int8 in place of uint8, so the codes end at -128 and 127."


rule = Rule(
    code="uint8-quantization",
    stage="miscomputed",
    match=match,
    repair=in_floats,
    fix="Use the repaired model, which computes in floats, or quantise to symmetric int8.",
    example="""g (float[4,8] x) => (float[4,8] y) <float scale = {0.01}, uint8 zero = {0}> {
        codes = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(codes, scale, zero) }""",
)
