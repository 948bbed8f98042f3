"""Chains of reductions over short axes, as in the Sinkhorn steps of hyper-connections."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term, constant_input, fixed_size
from labkit.graph.rules.rule import Rule

# The builder writes out a reduction of up to six values, and with it all that each depends on.
_LONGEST, _MOST_WRITTEN_OUT = 6, 1 << 12
_REPEATS, _NODES_BETWEEN = 4, 4
# From the result on the repeated axis to the node's own.
_UNDONE: dict[str, Callable[[Term], Term]] = {
    "ReduceL2": lambda y: y / math.sqrt(_REPEATS),
    "ReduceLogSumExp": lambda y: y - math.log(_REPEATS),
    "ReduceMax": lambda y: y,
    "ReduceMean": lambda y: y,
    "ReduceSum": lambda y: y / _REPEATS,
    "Softmax": lambda y: y * _REPEATS,
}


def _short_axis(node: ir.Node) -> tuple[int, int] | None:
    """The axis that it reduces, and that axis's size."""
    x = node.inputs[0] if is_standard(node, *_UNDONE) else None
    if x is None or not x.shape:
        return None
    axes = constant_input(node, 1)
    listed = node.attributes.get_ints("axes", []) if axes is None else axes.ravel().tolist()
    if node.op_type == "Softmax":
        listed = [node.attributes.get_int("axis", -1)]
    size = fixed_size(x, listed[0]) if len(listed) == 1 else None
    return (listed[0] % len(x.shape), size) if size and 1 < size <= _LONGEST else None


def _written_out(node: ir.Node, neighbours: Callable[[ir.Node], Sequence[ir.Node]]) -> int:
    """Along the chain in one direction, each turn to another axis multiplies it."""
    written, axis, level, gap = 1, None, [node], 0
    while written <= _MOST_WRITTEN_OUT and gap <= _NODES_BETWEEN:
        gap += 1
        for each in level:
            if (short := _short_axis(each)) and short[0] != axis:
                written, axis, level, gap = written * short[1], short[0], [each], 0
                break
        level = list(dict.fromkeys(other for each in level for other in neighbours(each)))
    return written


def _is_in_a_long_chain(node: ir.Node) -> bool:
    if (short := _short_axis(node)) is None:
        return False
    before, after = (_written_out(node, way) for way in (ir.Node.predecessors, ir.Node.successors))
    return before * after > _MOST_WRITTEN_OUT * short[1]  # Both have counted the node itself.


def _repeated(node: ir.Node, x: Term, *axes: Term) -> Term:
    if (short := _short_axis(node)) is None:  # A newer opset has spelled it otherwise.
        raise RewriteError("reduces more than one axis")
    axis, size = short
    repeats = [_REPEATS if each == axis else 1 for each in range(len(x.shape))]
    longer = x.apply("Tile", x.writer.constant(repeats))  # The builder sees through a Concat.
    y = _UNDONE[node.op_type](longer.apply(node.op_type, *axes, **node.attributes))
    return y.slice(0, size, axis) if node.op_type == "Softmax" else y


REDUCTION_HANG = Rule(
    code="reduction-hang",
    meaning="""A chain of reductions over axes of two to six values, first one axis and then
    another. Each step multiplies the time of the build, and ten take minutes. The repair repeats
    the axis four times, and corrects the result for that.""",
    stage="miscomputed",
    on=tuple(_UNDONE),
    when=_is_in_a_long_chain,
    message="TensorRT may hang as it builds this {node.op_type}, in a chain over short axes.",
    formula=_repeated,
    opset=13,
    fix="Pad the axes to seven values or more, or build with labkit.build_engine, which does.",
    example="g (float[8,4,4] x0) => (float[8,4,4] x16) {"
    + " ".join(f"x{i + 1} = Softmax<axis={1 + i % 2}>(x{i})" for i in range(16))
    + "}",
    hangs=True,
)
