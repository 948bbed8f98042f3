"""QuantizeLinear or DequantizeLinear that is not symmetric, or has codes that TensorRT lacks.

The repair does the same arithmetic in floats, for each tensor, axis or block. If only weights are
at fault, such as int32 biases, the rest stays quantised. Otherwise the whole graph goes to floats.
"""

import onnx_ir as ir

from labkit.graph.analysis import constant, depends_on_data
from labkit.graph.dequantize import code_type, in_floats
from labkit.rules.rule import Rule

_NATIVE = (ir.DataType.INT8, ir.DataType.INT4)


def match(node: ir.Node) -> str | None:
    if (dtype := code_type(node)) is None:
        return None
    if len(node.inputs) > 2 and (zero := node.inputs[2]):
        tensor = constant(zero)
        if tensor is None or tensor.numpy().any():
            return "TensorRT quantises only symmetrically, with a zero point that is a constant 0."
    return None if dtype in _NATIVE else f"TensorRT has no {dtype.name.lower()} quantisation."


def repair(model: ir.Model) -> None:
    faults = list(filter(match, model.graph.all_nodes()))
    in_floats(model, () if any(depends_on_data(node.inputs[0]) for node in faults) else faults)


rule = Rule(
    code="zero-point",
    match=match,
    repair=repair,
    fix="The repaired model does the same arithmetic in floats, so it gains no speed from 8 bits. "
    "The float model is the better start: build it in fp16, or quantise it to symmetric int8.",
    example="""g (float[4,8] x) => (float[4,8] y) <float scale = {0.02}, int8 zero = {-20}> {
        codes = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(codes, scale, zero) }""",
)
