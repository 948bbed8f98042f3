"""TopK, as a sort."""

import math

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.expressions import INT32, INT64, Term, constant_input, fixed_size
from labkit.graph.rules.indexing.bits import complement, digits, ordinal, sign_and_rest
from labkit.graph.rules.indexing.sorting import base_for, sorted_order
from labkit.graph.rules.rule import Rule

MOST = 3840


def _most_asked(node: ir.Node) -> int | None:
    if len(node.inputs) == 1:  # Before opset 10.
        return node.attributes.get_int("k")
    if (k := constant_input(node, 1)) is not None:
        return int(k.max(initial=0))
    axis = node.attributes.get_int("axis", -1)
    if (made := fixed_size(node.outputs[0], axis)) is not None:
        return made
    read = fixed_size(node.inputs[0], axis)
    return read if read is not None and read <= MOST else None


def _top(node: ir.Node, x: Term, k: Term) -> tuple[Term, Term]:
    if x.dtype in (ir.DataType.DOUBLE, ir.DataType.UINT64):
        raise RewriteError(f"sorts {x.dtype.name.lower()} values, which TensorRT cannot hold")
    writer, rank = x.writer, len(x.shape)
    axis = node.attributes.get_int("axis", -1) % rank
    keys = ordinal(x) if x.dtype.is_floating_point() else x
    keys = keys.cast(INT64 if keys.dtype in (INT64, ir.DataType.UINT32) else INT32)
    keys = complement(keys) if node.attributes.get_int("largest", 1) else keys
    swapped = [{axis: rank - 1, rank - 1: axis}.get(i, i) for i in range(rank)]
    keys = keys.transpose(*swapped)

    base = base_for(None if None in x.shape else math.prod(filter(None, x.shape)))
    bits, step = keys.dtype.bitwidth, base.bit_length() - 1
    negative, rest = sign_and_rest(keys.apply("Flatten", axis=rank - 1))
    *low, top = digits(rest, base, math.ceil(bits / step))
    top = negative.where(top, top + (1 << bits - 1 - step * len(low)))
    order = sorted_order([*low, top], writer.constant([base]))

    order = order.apply("Reshape", keys.sizes(0, rank), allowzero=1)
    indices = order.slice(0, k, rank - 1).transpose(*swapped)
    return x.apply("GatherElements", indices, axis=axis), indices.cast(INT64)


@Rule(
    code="topk-too-large",
    meaning="""A TopK of over 3840 values. It parses, and then fails to build. The repair sorts the
    whole axis with a radix sort, and keeps the first K. Ties go to the lower index, and NaN counts
    as the largest value, as in torch. Sizes and K may be dynamic. It declines fp64, and more than 4
    million values in all.""",
    on=("TopK",),
    formula=_top,
    fix=f"Ask for {MOST} values or fewer. A rewrite sorts the whole axis, "
    "which takes about seven times as long as torch's topk.",
)
def topk_too_large(node: ir.Node) -> str | None:
    if (k := _most_asked(node)) is not None and k <= MOST:
        return None
    asked = f"{k} values" if k else "a number of values that is not fixed"
    return f"TopK asks for {asked}, and TensorRT gives {MOST} at most."
