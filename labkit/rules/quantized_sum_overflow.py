"""A matrix product of two INT8 or FP8 operands whose scales are fp16, one for each channel.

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

_STEPS = ",".join(map(str, range(8192, 8256)))  # A float16 is written as its bits: 1/128 and up.


def match(node: ir.Node) -> str | None:
    scales = (n.inputs[1] for n in with_quantizers(node) if n.op_type == "DequantizeLinear")
    single = all(s and s.shape is not None and set(s.shape) <= {1} for s in scales)
    if node.outputs[0].dtype == FP16 and not single and depends_on_data(*node.inputs):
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
    example=f"""g (float16[64,64] x) => (float16[64,64] y)
        <float16 step = {{8192}}, int8 zero = {{0}}, float16[64] steps = {{{_STEPS}}},
        int8[64] zeros = {{{"0," * 63}0}}, int8[64,64] w = {{{"127,-90," * 2047}127,-90}}> {{
        codes = QuantizeLinear(x, step, zero)  a = DequantizeLinear(codes, step, zero)
        b = DequantizeLinear(w, steps, zeros)  y = MatMul(a, b) }}""",
)
