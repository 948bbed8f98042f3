"""TF32 at its worst, spelled out for the CPU; and products that it cannot harm.

Some kernels round their operands to TF32's ten mantissa bits, and others cut the rest off. Cutting
shrinks every product a little, and that adds up from layer to layer where rounding would cancel.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.graph.analysis import constant, is_standard, remove_dead_nodes
from labkit.graph.expressions import Term, Writer, replace_nodes
from labkit.graph.precision.casts import BF16, FP32, add_weight

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_MANTISSA_BITS = 10


def with_operands_cut(model: ir.Model) -> ir.Model:
    """A copy of a flattened graph in which each fp32 product reads its operands cut to TF32."""
    copy = model.clone()
    for node in [node for node in copy.graph.all_nodes() if is_standard(node, *_PRODUCTS)]:
        writer = Writer(f"{node.name}/tf32")
        for slot, value in enumerate(node.inputs[:2]):
            if value is not None and value.dtype == ir.DataType.FLOAT:
                node.replace_input_with(slot, _cut(Term(writer, value, value.dtype)).value)
        node.prepend(writer.nodes)
    passes.NameFixPass()(copy)
    return copy


def without_tf32(model: ir.Model, names: Collection[str]) -> None:
    """Give these products fp32's accuracy on a TensorRT that always uses TF32, in place.

    Each operand is split into a high part, which TF32 holds exactly, and the rest. Three of the
    four products of those parts are all that counts, so it costs three times the arithmetic.
    """

    def formula(node: ir.Node, x: Term, w: Term, *bias: Term | None) -> Term:
        (x_high, x_low), (w_high, w_low) = _split(x), _split(w)
        attributes: dict[str, Any] = dict(node.attributes)
        product = partial(x.writer.op, node.op_type, **attributes)
        return product(x_low, w_high) + product(x_high, w_low) + product(x_high, w_high, *bias)

    products = [n for n in model.graph if n.name in names and is_standard(n, *_PRODUCTS)]
    fit = [n for n in products if n.outputs[0].dtype == FP32 and n.inputs[1:2]]
    if fit := [node for node in fit if node.op_type != "Einsum" or len(node.inputs) == 2]:
        replace_nodes(model, fit, formula)
        remove_dead_nodes(model)


def _split(x: Term) -> tuple[Term, Term]:
    if (tensor := constant(x.value)) is None:
        return (high := x.cast(BF16).cast(FP32)), x - high
    rounded = tensor.numpy().astype(BF16.numpy()).astype("float32")
    graph = x.value.graph
    assert graph is not None
    pair = (add_weight(graph, x.value, part, FP32) for part in (rounded, tensor.numpy() - rounded))
    return Term(x.writer, next(pair), FP32), Term(x.writer, next(pair), FP32)


def _cut(x: Term) -> Term:
    size = x.apply("Abs")
    exponent = ((size + 1e-30).apply("Log") / math.log(2)).apply("Floor")
    step = x.writer.constant(2, x.dtype).apply("Pow", exponent - _MANTISSA_BITS)
    return (size / step).apply("Floor") * step * x.apply("Sign")
