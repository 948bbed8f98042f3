"""Nodes that leave fp16's range on loud or silent inputs, whether or not a sample shows it."""

import math

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.graph.precision.casts import FP32

_WHOLE = ("LpNormalization", "MeanVarianceNormalization", "ReduceL2")
_SUMS = ("AveragePool", "CumSum", "GlobalAveragePool", "ReduceMean", "ReduceSum")
# What these make of a square is still on a square's scale.
_CARRYING = (
    *("Add", "Cast", "Clip", "Div", "Expand", "Flatten", "Identity", "Max", "Mul", "Pad"),
    *("Reshape", "Slice", "Squeeze", "Sub", "Sum", "Transpose", "Unsqueeze"),
)
_ROOTS = ("Log", "Pow", "Reciprocal", "Sqrt")
LARGEST = float(np.finfo(np.float16).max)


def fragile_nodes(model: ir.Model) -> set[str]:
    """The names of those that are fp32."""
    nodes = [n for n in model.graph.all_nodes() if is_standard(n) and n.outputs[0].dtype == FP32]
    return {node.name or "" for node in _sums_of_squares(nodes) | _epsilons(nodes)}


def _sums_of_squares(nodes: list[ir.Node]) -> set[ir.Node]:
    """From each square that is summed, up to the root that is taken of the sum."""
    chains: dict[ir.Value, set[ir.Node]] = {}
    found: set[ir.Node] = set()
    for node in nodes:
        floats = [v for v in node.inputs if v and v.dtype == FP32 and constant(v) is None]
        if node.op_type in _WHOLE:
            found.add(node)
        elif _is_square(node):
            chains[node.outputs[0]] = {node}
            if node.op_type == "ReduceSumSquare":
                found.add(node)
        elif (
            node.op_type in (*_SUMS, *_CARRYING, *_ROOTS) and floats and chains.keys() >= {*floats}
        ):
            chain = {node}.union(*(chains[value] for value in floats))
            if node.op_type in _SUMS or len(floats) > 1 or not found.isdisjoint(chain):
                found |= chain
            if node.op_type not in _ROOTS:
                chains[node.outputs[0]] = chain
    return found


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        exponent = constant(node.inputs[1]) if node.inputs[1] else None
        return exponent is not None and bool((exponent.numpy() == 2).all())
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op_type == "ReduceSumSquare"


def _epsilons(nodes: list[ir.Node]) -> set[ir.Node]:
    """From each constant that keeps a value off 0, until the value and its inverse fit in fp16."""
    at_zero: dict[ir.Value | None, float] = {}  # The logarithm of what each is on silence.
    found: set[ir.Node] = set()
    for node in nodes:
        read = [at_zero[value] for value in node.inputs if value in at_zero]
        if node.op_type in ("Add", "Clip", "Max"):
            read += [math.log(x) for x in map(_number, node.inputs) if 0 < x < 1 / LARGEST]
        if not read or node.op_type not in (*_SUMS, *_CARRYING, *_ROOTS):
            continue
        found.add(node)
        last = node.inputs[-1]
        power = {"Log": 0, "Pow": _number(last), "Reciprocal": -1, "Sqrt": 0.5}.get(node.op_type, 1)
        if node.op_type == "Div" and last in at_zero:
            power = -1 if _number(node.inputs[0]) else 0
        elif node.op_type == "Mul" and read[0] > 0 and not any(map(_number, node.inputs)):
            power = 0  # The inverse has met the 0 that it divides.
        if abs(power * read[0]) > math.log(LARGEST):
            at_zero[node.outputs[0]] = power * read[0]
    return found


def _number(value: ir.Value | None) -> float:
    """0 unless the value is one constant."""
    tensor = constant(value) if value else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else 0
