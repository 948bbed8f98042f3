"""Graphs that came quantised, in forms that TensorRT lacks."""

from collections.abc import Collection

import ml_dtypes
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import ROUNDS_TO_8_BITS, depends_on_data, is_standard, remove_dead_nodes
from labkit.graph.expressions import (
    FP32,
    INT32,
    Formula,
    Term,
    Writer,
    constant_input,
    replace_nodes,
)
from labkit.graph.precision.casts import FP16, widen
from labkit.graph.precision.quantized_products import with_quantizers
from labkit.graph.rules.rule import Rule
from labkit.graph.simplify import fold_constants

UINT8 = ir.DataType.UINT8
# What gives the same numbers in floats. Arithmetic does not: integers wrap and truncate.
MOVES = {
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Identity", "Pad", "Gather", "GatherElements"),
    *("GatherND", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
    *("Unsqueeze", "Where", "Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"),
}
# Codes are divided by this before a product, or its sums would pass fp16's end. It is exact.
_SHIFT = 256
_NATIVE = (ir.DataType.INT8, ir.DataType.INT4)


def only_moves(node: ir.Node) -> bool:
    if is_standard(node, "Resize"):
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return is_standard(node, *MOVES)


def code_type(node: ir.Node) -> ir.DataType | None:
    """The integer type that a QuantizeLinear makes, or that a DequantizeLinear reads."""
    if not is_standard(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return codes.dtype if codes and codes.dtype and codes.dtype.is_integer() else None


def is_integer_operator(node: ir.Node) -> bool:
    return is_standard(node, *_INTEGER_OPERATORS)


def in_floats(model: ir.Model, only: Collection[ir.Node] = ()) -> None:
    """Rewrite, in a flattened graph, these nodes or else all that work on integer codes."""
    before = set(model.graph.all_nodes())
    nodes = [n for n in model.graph.all_nodes() if code_type(n) or is_integer_operator(n)]
    replace_nodes(
        model, list(only) or nodes, lambda node, *given: _FORMULAS[node.op_type](node, *given)
    )
    for node in list(model.graph.all_nodes()):
        _absorb_shift(node)
    remove_dead_nodes(model)
    passes.IdentityEliminationPass()(model)  # Only a Cast may make a uint8 output.
    fold_constants(model, set(model.graph.all_nodes()) - before)


def _floats(codes: Term) -> Term:
    """In fp32. It goes back to where the codes were made, so that none is left in between."""
    writer, node = codes.writer, codes.value.producer()
    if node and (source := _made_from(codes.value, "codes")):
        return Term(writer, source, FP32)
    if not node or not only_moves(node) or codes.dtype.bitwidth > 16:
        return codes.cast(FP32)
    given = [Term(writer, v, v.dtype or FP32) if v else None for v in node.inputs]
    given = [_floats(term) if term and term.dtype == codes.dtype else term for term in given]
    types = [FP32 if v.dtype == codes.dtype else v.dtype or FP32 for v in node.outputs]
    return writer.ops(node.op_type, given, types, **node.attributes)[codes.value.index() or 0]


def _marked(result: Term, kind: str, source: Term) -> Term:
    result.value.meta[kind] = source.value
    return result


def _made_from(value: ir.Value | None, kind: str) -> ir.Value | None:
    """What a result was `_marked` with. `replace_nodes` puts an Identity after each."""
    node = value.producer() if value else None
    result = node.inputs[0] if node and is_standard(node, "Identity") else None
    return result.meta.get(kind) if result else None


def _codes(steps: Term, zero: Term | None, dtype: ir.DataType | None) -> Term:
    if dtype is None:
        raise RewriteError("has an output of unknown type")
    limits, steps = ml_dtypes.iinfo(dtype.numpy()), steps.apply("Round")
    if dtype.bitwidth <= 8:
        steps.writer.nodes[-1].metadata_props[ROUNDS_TO_8_BITS] = "true"
    codes = (steps + zero if zero else steps).clamp(limits.min, limits.max)
    return _marked(codes.cast(dtype), "codes", codes)


def _spread(numbers: Term, over: Term, axis: int, block: int = 0) -> Term:
    """Scales or zero points as floats that broadcast: one, one a slice, or one a block."""
    floats, shape = _floats(numbers), numbers.value.shape
    if block:
        return floats.take([place // block for place in range(over.fixed(axis))], axis)
    if shape is not None and shape.is_static() and set(shape.numpy()) <= {1}:
        return floats.apply("Squeeze") if len(shape) else floats
    if len(numbers.shape) != 1:
        return floats
    return floats.writer.reshape(floats, -1, *[1] * (len(over.shape[axis:]) - 1))


def _centred(codes: Term, zero: Term | None, axis: int, block: int = 0) -> Term:
    return _floats(codes) - _spread(zero, codes, axis, block) if zero else _floats(codes)


def _layout(node: ir.Node) -> tuple[int, int]:
    return node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)


def _quantize(node: ir.Node, x: Term, scale: Term, zero: Term | None = None) -> Term:
    steps = x.cast(FP32) / _spread(scale, x, *_layout(node))
    return _codes(steps, zero and _spread(zero, x, *_layout(node)), node.outputs[0].dtype)


def _dequantize(node: ir.Node, codes: Term, scale: Term, zero: Term | None = None) -> Term:
    y = _centred(codes, zero, *_layout(node)) * _spread(scale, codes, *_layout(node))
    return y.cast(node.outputs[0].dtype or scale.dtype)


def _quantize_dynamically(node: ir.Node, x: Term) -> list[Term]:
    low = x.apply("ReduceMin", keepdims=0).apply("Min", 0)
    scale = (x.apply("ReduceMax", keepdims=0).apply("Max", 0) - low) / 255
    scale = scale.equals(0).where(1, scale)
    zero = (low.apply("Neg") / scale).apply("Round")
    return [_codes(x / scale, zero, UINT8), scale, _codes(zero, None, UINT8)]


def _product(node: ir.Node, x: Term, w: Term, x_zero: Term | None, w_zero: Term | None) -> Term:
    """The integer sums, over the square of `_SHIFT`."""
    op_type, axis = ("Conv", 0) if "Conv" in node.op_type else ("MatMul", -1)
    x, w = _centred(x, x_zero, -2) / _SHIFT, _centred(w, w_zero, axis) / _SHIFT
    return x.apply(op_type, w, **node.attributes)


def _integer_product(
    node: ir.Node, x: Term, w: Term, x_zero: Term | None = None, w_zero: Term | None = None
) -> Term:
    sums = _product(node, x, w, x_zero, w_zero)
    return _marked((sums * _SHIFT * _SHIFT).apply("Round").cast(INT32), "sums", sums)


def _linear_product(
    node: ir.Node,
    x: Term,
    x_scale: Term,
    x_zero: Term,
    w: Term,
    w_scale: Term,
    w_zero: Term,
    scale: Term,
    zero: Term,
    bias: Term | None = None,
) -> Term:
    sums, channels = _product(node, x, w, x_zero, w_zero), 1 if "Conv" in node.op_type else -1
    if bias:
        sums += _spread(bias, x, channels) / _SHIFT**2
    ratio = _spread(x_scale, x, -2) * _spread(w_scale, x, channels) / _floats(scale)
    return _codes(sums * (ratio * _SHIFT * _SHIFT), _floats(zero), zero.dtype)


def _absorb_shift(node: ir.Node) -> None:
    """In float(sums) * (scale * scale), fp16 holds neither factor. Shifted, it holds both."""
    for slot, value in enumerate(node.inputs if is_standard(node, "Mul") else ()):
        cast, scale = value and value.producer(), node.inputs[1 - slot]
        sums = _made_from(cast.inputs[0], "sums") if cast and is_standard(cast, "Cast") else None
        if sums and scale and scale.dtype == FP32:
            writer, maker = Writer(f"{node.name}/shift"), scale.producer()
            factors = maker.inputs if maker and is_standard(maker, "Mul") else [scale]
            first, *rest = (Term(writer, factor, FP32) * _SHIFT for factor in factors if factor)
            node.replace_input_with(1 - slot, (first * (rest[0] if rest else _SHIFT)).value)
            node.replace_input_with(slot, sums)
            node.prepend(writer.nodes)
            return


_INTEGER_OPERATORS: dict[str, Formula] = {
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _integer_product,
    "ConvInteger": _integer_product,
    "QLinearMatMul": _linear_product,
    "QLinearConv": _linear_product,
}
_FORMULAS = _INTEGER_OPERATORS | {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}


def _is_shifted(node: ir.Node) -> bool:
    """Whether it has a zero point that is not a constant 0."""
    zero = constant_input(node, 2)
    return any(node.inputs[2:]) and (zero is None or bool(zero.any()))


def _repair_zero_points(model: ir.Model) -> None:
    faults = zero_point.nodes_in(model)
    in_floats(model, () if any(depends_on_data(node.inputs[0]) for node in faults) else faults)


@Rule(
    code="zero-point",
    meaning="""QuantizeLinear or DequantizeLinear that is not symmetric, or has codes that TensorRT
    lacks. The repair does the same arithmetic in floats, for each tensor, axis or block. If only
    weights are at fault, such as int32 biases, the rest stays quantised. Otherwise the whole graph
    goes to floats.""",
    repair=_repair_zero_points,
    fix="A rewrite does the same arithmetic in floats, so it gains no speed from 8 bits. "
    "The float model is the better start: build it in fp16, or quantise it to symmetric int8.",
)
def zero_point(node: ir.Node) -> str | None:
    if (dtype := code_type(node)) is None:
        return None
    if _is_shifted(node):
        return "TensorRT quantises only symmetrically, with a zero point that is a constant 0."
    return None if dtype in _NATIVE else f"TensorRT has no {dtype.name.lower()} quantisation."


@Rule(
    code="int8-convolution",
    meaning="""A convolution of INT8 operands, on a TensorRT that has no kernel for it, as
    TensorRT-RTX 1.4. The repair is that of `zero-point`: the same arithmetic in floats. All such
    nodes are one finding.""",
    on=("Conv", "ConvTranspose"),
    repair=in_floats,
    fix="A rewrite does the same arithmetic in floats, so it gains no speed from 8 bits. "
    "Check the float model with --precision int8, which quantises only what works here.",
)
def int8_convolution(node: ir.Node) -> str | None:
    sources = (value and value.producer() for value in node.inputs[:2])
    in_int8 = all(source and code_type(source) == ir.DataType.INT8 for source in sources)
    return "This TensorRT builds no INT8 convolution." if in_int8 else None


INTEGER_OPERATOR = Rule(
    code="integer-operator",
    meaning="""What `quantize_dynamic` writes, DynamicQuantizeLinear, MatMulInteger and ConvInteger,
    and also QLinearMatMul and QLinearConv. The repair does the same arithmetic in floats, scaled by
    a power of two so that fp16 holds the sums. In fp32 they are exact up to 2^24.""",
    when=is_integer_operator,
    message="TensorRT has no {node.op_type}, which is quantisation as a CPU does it.",
    repair=in_floats,
    fix="A rewrite does the same arithmetic in floats, so it is slower and less accurate "
    "than the model that it was quantised from. That float model is the better start.",
)


UINT8_QUANTIZATION = Rule(
    code="uint8-quantization",
    meaning="""QuantizeLinear to uint8 with a zero point of 0, as after a ReLU. TensorRT builds it
    as int8. The repair is that of `zero-point`: the same arithmetic in floats.""",
    stage="miscomputed",
    on=("QuantizeLinear",),
    when=lambda node: code_type(node) == UINT8 and not _is_shifted(node),
    message="TensorRT quantises to int8 in place of uint8, so the codes end at -128 and 127.",
    repair=in_floats,
    fix="Quantise to symmetric int8. A rewrite computes in floats.",
    example="""g (float[4,8] x) => (float[4,8] y) <float scale = {0.01}, uint8 zero = {0}> {
        codes = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(codes, scale, zero) }""",
)


_STEPS = ",".join(map(str, range(8192, 8256)))  # A float16 is written as its bits: 1/128 and up.


def _widen_scales(model: ir.Model) -> None:
    products = quantized_sum_overflow.nodes_in(model)
    nodes = [each for node in products for each in with_quantizers(node)]
    widen(model, {node.name or "" for node in nodes})
    fold_constants(model, nodes)


@Rule(
    code="quantized-sum-overflow",
    meaning="""A matrix product of two INT8 or FP8 operands whose scales are fp16, one for each
    channel. TensorRT-RTX rounds the sum of the codes to fp16 before it scales it, and five products
    of 127 and 127 are enough to overflow. With fp32 scales it is right, and labkit's own conversion
    keeps those.""",
    stage="miscomputed",
    repair=_widen_scales,
    fix="Give the product fp32 scales, which leaves it in eight bits.",
    example=f"""g (float16[64,64] x) => (float16[64,64] y)
        <float16 step = {{8192}}, int8 zero = {{0}}, float16[64] steps = {{{_STEPS}}},
        int8[64] zeros = {{{"0," * 63}0}}, int8[64,64] w = {{{"127,-90," * 2047}127,-90}}> {{
        codes = QuantizeLinear(x, step, zero)  a = DequantizeLinear(codes, step, zero)
        b = DequantizeLinear(w, steps, zeros)  y = MatMul(a, b) }}""",
)
def quantized_sum_overflow(node: ir.Node) -> str | None:
    scales = (n.inputs[1] for n in with_quantizers(node) if n.op_type == "DequantizeLinear")
    single = all(s and s.shape is not None and set(s.shape) <= {1} for s in scales)
    if node.outputs[0].dtype != FP16 or single or not depends_on_data(*node.inputs):
        return None
    return f"TensorRT holds the sums of this quantised {node.op_type} in fp16, and they overflow."
