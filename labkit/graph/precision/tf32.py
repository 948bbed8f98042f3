"""TF32 at its worst, spelled out for the CPU.

Some kernels round their operands to TF32's ten mantissa bits, and others cut the rest off. Cutting
shrinks every product a little, and that adds up from layer to layer where rounding would cancel.
"""

import math

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.graph.analysis import PRODUCTS, is_standard
from labkit.graph.expressions import Term, Writer

_MANTISSA_BITS = 10


def with_operands_cut(model: ir.Model) -> ir.Model:
    """A copy of a flattened graph in which each fp32 product reads its operands cut to TF32."""
    copy = model.clone()
    for node in [node for node in copy.graph.all_nodes() if is_standard(node, *PRODUCTS)]:
        writer = Writer(f"{node.name}/tf32")
        for slot, value in enumerate(node.inputs[:2]):
            if value is not None and value.dtype == ir.DataType.FLOAT:
                node.replace_input_with(slot, _cut(Term(writer, value, value.dtype)).value)
        node.prepend(writer.nodes)
    passes.NameFixPass()(copy)
    return copy


def _cut(x: Term) -> Term:
    size = x.apply("Abs")
    exponent = ((size + 1e-30).apply("Log") / math.log(2)).apply("Floor")
    step = x.writer.constant(2, x.dtype).apply("Pow", exponent - _MANTISSA_BITS)
    return (size / step).apply("Floor") * step * x.apply("Sign")
