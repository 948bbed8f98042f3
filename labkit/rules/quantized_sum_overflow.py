"""A matrix product of two INT8 or FP8 operands whose scales are fp16.

TensorRT-RTX rounds the sum of the codes to fp16 before it scales it, and five products of 127 and
127 are enough to overflow. With fp32 scales it is right, and labkit's own conversion keeps those.
"""

import onnx_ir as ir

from labkit.graph.analysis import depends_on_data
from labkit.graph.precision.casts import FP16
from labkit.graph.precision.quantized_products import with_quantizers
from labkit.graph.precision.widen import widen
from labkit.graph.simplify import fold_constants
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if node.outputs[0].dtype == FP16 and with_quantizers(node) and depends_on_data(*node.inputs):
        return (
            f"TensorRT holds the sums of this quantised {node.op_type} in fp16, and they overflow."
        )
    return None


def repair(model: ir.Model) -> None:
    products = filter(match, model.graph.all_nodes())
    nodes = [each for node in products for each in with_quantizers(node)]
    widen(model, {node.name or "" for node in nodes})
    fold_constants(model, nodes)


rule = Rule(
    code="quantized-sum-overflow",
    stage="miscomputed",
    match=match,
    repair=repair,
    fix="Use the repaired model, which gives the product fp32 scales and leaves it in eight bits.",
    example="""g (float16[64,64] x) => (float16[64,64] y)
        <float16 scale = {8192}, int8 zero = {0}, int64[2] size = {64, 64}> {
        codes = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(codes, scale, zero)
        w = ConstantOfShape<value=int8[1] {127}>(size)  b = DequantizeLinear(w, scale, zero)
        y = MatMul(a, b) }""",  # A float16 is written as its bits: this one is 1/128.
)
