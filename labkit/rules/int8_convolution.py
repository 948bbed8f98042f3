"""A convolution of INT8 operands, on a TensorRT that has no kernel for it, as TensorRT-RTX 1.4.

The repair is that of `zero-point`: the same arithmetic in floats. All such nodes are one finding.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.dequantize import code_type, in_floats
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    sources = (value and value.producer() for value in node.inputs[:2])
    if is_standard(node, "Conv", "ConvTranspose") and all(
        source and code_type(source) == ir.DataType.INT8 for source in sources
    ):
        return "This TensorRT builds no INT8 convolution."
    return None


rule = Rule(
    code="int8-convolution",
    match=match,
    repair=in_floats,
    once=True,
    fix="The repaired model does the same arithmetic in floats, so it gains no speed from 8 bits. "
    "Check the float model with --precision int8, which quantises only what works here.",
    example="""g (float[1,16,8,8] x, float[16,16,3,3] w) => (float[1,16,6,6] y)
        <float scale = {0.03125}, int8 zero = {0}> {
        p = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(p, scale, zero)
        q = QuantizeLinear(w, scale, zero)  b = DequantizeLinear(q, scale, zero)
        y = Conv(a, b) }""",
)
