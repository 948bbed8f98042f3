"""Integer and bitwise operators."""

import numpy as np
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import constant, is_standard, remove_dead_nodes, values_of
from labkit.graph.expressions import BOOL, FP32, INT32, INT64, Term, Writer, replace_nodes
from labkit.graph.rules.rule import Rule

UINT8 = ir.DataType.UINT8
_PAIRWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
_OPERATORS = (*_PAIRWISE, "BitwiseNot", "BitShift")
# The signed type that holds the same bits.
_TWINS = {ir.DataType.UINT32: INT32, ir.DataType.UINT64: INT64}
_CARRIERS = {INT32: INT32, INT64: INT64, UINT8: INT32, **_TWINS}


def digits(number: Term, base: Term | int, count: int) -> list[Term]:
    """Of a number from 0 to below base^count, as int32 and the lowest first."""
    found = []
    for _ in range(count - 1):
        rest = number / base
        found.append(number - rest * base)
        number = rest
    return [digit.cast(INT32) for digit in (*found, number)]


def sign_and_rest(number: Term) -> tuple[Term, Term]:
    """The highest bit as a boolean, and the number that the other bits spell."""
    negative = number < 0
    return negative, number - negative.cast(number.dtype) * int(number.dtype.min)


def complement(number: Term) -> Term:
    """Every bit flipped. It reverses the order, and unlike a negation it cannot overflow."""
    return number.writer.constant(-1, number.dtype) - number


def floor_divide(number: Term, divisor: Term) -> Term:
    """By a positive divisor. Div rounds toward zero."""
    quotient = number / divisor
    return quotient - (quotient * divisor > number).cast(number.dtype)


def ordinal(number: Term) -> Term:
    """An int32 that compares as this float does, with NaN above infinity: its bits, and its sign.

    Each float here leads to a Cast to an integer, which keeps it in fp32 in an fp16 build.
    """
    number, limits, one = number.cast(FP32), np.finfo(np.float32), 1 << 23
    size, sign = number.apply("Abs"), number.apply("Sign").cast(INT32)
    missing = size.apply("IsNaN", dtype=BOOL)
    finite = missing.where(0.0, size).apply("Min", float(limits.max))
    # The nearest exponent is the right one or one more, however coarse the logarithm is.
    logarithm = finite.apply("Max", float(limits.tiny)).apply("Log") / np.log(2)
    exponent = (logarithm + 126.5).cast(INT32).clamp(0, 253)
    # In two factors, since 2^-127 is subnormal and a GPU may take it for zero.
    roots = number.writer.constant(2.0 ** (75 - np.arange(128)), FP32)
    mantissa = (finite * roots.take(exponent / 2) * roots.take((exponent + 1) / 2)).cast(INT32)
    too_high = (mantissa < 2 * one) & (exponent > 0)
    bits = exponent * one + too_high.where(mantissa - one, mantissa / 2)
    bits += (size > float(limits.max)).cast(INT32)
    return missing.where(int(INT32.max), bits * sign)


def repair(model: ir.Model) -> None:
    """Unsigned values are worked out at the casts that end them, and then nothing reads them."""
    nodes = bit_operation.nodes_in(model)
    replace_nodes(model, [n for n in nodes if n.outputs[0].dtype not in _TWINS], _rewritten)
    remove_dead_nodes(model)
    if left := bit_operation.nodes_in(model):
        raise RewriteError(f"node {left[0].name!r} gives an unsigned type that TensorRT lacks")


def _rewritten(node: ir.Node, given: Term, *_: Term) -> Term:
    result, dtype = _result(given.writer, node), node.outputs[0].dtype
    return result.cast(FP32).cast(UINT8) if dtype == UINT8 else result


def _carried(writer: Writer, value: ir.Value | None) -> Term:
    """The same bits in int32 or int64."""
    if value is None or value.dtype not in _CARRIERS:
        raise RewriteError(f"works on {value and value.dtype}, in which TensorRT cannot compute")
    carrier, term = _CARRIERS[value.dtype], Term(writer, value, value.dtype)
    if (known := constant(value)) is not None:
        return writer.constant(known.numpy().astype(carrier.numpy()), carrier)
    if value.dtype not in _TWINS:
        return term.cast(FP32).cast(INT32) if value.dtype == UINT8 else term
    if (maker := value.producer()) is None or not is_standard(maker, "Cast", *_OPERATORS):
        raise RewriteError(f"reads {value.name!r}, of an unsigned type that TensorRT lacks")
    return _result(writer, maker)


def _result(writer: Writer, node: ir.Node) -> Term:
    (x, *others), dtype = (_carried(writer, v) for v in node.inputs), node.outputs[0].dtype
    if node.op_type == "Cast":
        unsigned = node.inputs[0] is not None and node.inputs[0].dtype in _TWINS
        if dtype not in (INT32, INT64, *_TWINS):
            raise RewriteError(f"casts unsigned bits to {dtype}, and not to int32 or int64")
        cast = x.cast(_CARRIERS[dtype])
        widened = unsigned and cast.dtype.bitwidth > x.dtype.bitwidth
        return (cast < 0).where(cast + (1 << 32), cast) if widened else cast
    assert dtype is not None
    if node.op_type == "BitwiseNot":
        return complement(x) + 256 if dtype == UINT8 else complement(x)
    if node.op_type == "BitShift":
        return _shifted(x, others[0], dtype, node.attributes.get_string("direction") == "LEFT")
    return _pairwise(x, others[0], dtype.itemsize, _PAIRWISE[node.op_type])


def _pairwise(x: Term, y: Term, size: float, operation: np.ufunc) -> Term:
    table = x.writer.constant(operation.outer(np.arange(256), np.arange(256)).ravel(), INT32)
    if size == 1:
        return table.take(x * 256 + y)
    *low, top = (table.take(a * 256 + b) for a, b in zip(_bytes(x), _bytes(y), strict=True))
    result = (top > 127).where(top - 256, top).cast(x.dtype)
    for byte in reversed(low):
        result = result * 256 + byte.cast(x.dtype)
    return result


def _bytes(number: Term) -> list[Term]:
    negative, rest = sign_and_rest(number)
    *low, top = digits(rest, 256, number.dtype.bitwidth // 8)
    return [*low, negative.where(top + 128, top)]


def _shifted(x: Term, by: Term, dtype: ir.DataType, left: bool) -> Term:
    """A shift by a negative number, or by the width or more, leaves only the fill."""
    bits = dtype.bitwidth
    by = ((by < 0) | (by > bits)).where(bits, by)

    def at_shift(numbers: list[int]) -> Term:
        wrapped = np.array(numbers, np.uint64).astype(x.dtype.numpy())
        return x.writer.constant(wrapped, x.dtype).take(by)

    powers = [1 << i for i in range(bits)]
    if left:
        product = x * at_shift([*powers, 0])  # It wraps around, as the shift does.
        return product - product / 256 * 256 if dtype == UINT8 else product
    negative, rest = sign_and_rest(x)
    fitting = x.dtype.bitwidth - 1  # The powers of two that a signed type holds.
    low = (by < fitting).where(rest / at_shift([*powers, 256][:fitting] + [1] * 2), 0)
    # The highest bit moves like the others. In a signed type it counts as negative.
    high = at_shift([*powers[::-1], int(dtype.is_signed())])
    return negative.where(low - high if dtype.is_signed() else low + high, low)


@Rule(
    code="bit-operation",
    meaning="""BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot or BitShift. TensorRT has none of them.
    The repair looks up each pair of bytes in a table, and shifts by multiplying or dividing. It
    takes int32, int64 and uint8, and negative numbers too. It also takes uint32 and uint64 between
    casts from and to signed types, as torch writes `<<` and `>>`. It declines the other types,
    which TensorRT cannot compute in.""",
    repair=repair,
    fix="Write masks and shifts as remainders, products and quotients. A rewrite takes about four "
    "times as long as torch on two variable operands.",
)
def bit_operation(node: ir.Node) -> str | None:
    if is_standard(node, *_OPERATORS):
        return f"TensorRT has no {node.op_type}, nor any other operation on bits."
    if is_standard(node, "Cast") and any(value.dtype in _TWINS for value in values_of(node)):
        near = (*node.predecessors(), *node.successors())
        if any(is_standard(other, *_OPERATORS) for other in near):
            return "This Cast serves an operation on unsigned bits, and TensorRT has neither."
    return None
