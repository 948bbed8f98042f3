"""What follows from the weights alone, computed once. TensorRT would repeat some of it each run."""

import math
from contextlib import suppress

import onnx_ir as ir

from labkit.graph.analysis import constant, depends_on_data, reads, static_shape, subgraphs
from labkit.graph.expressions import constant_input
from labkit.graph.model_file import as_file
from labkit.graph.onnx_runtime import run_onnx
from labkit.graph.partition import RANDOM, extracted
from labkit.graph.precision.casts import FP32, add_constant

_MOST_VALUES = 1 << 22
_NOT_FIXED = (*RANDOM, "Quantize", "Dequantize")


def fold_constants(model: ir.Model, nodes: list[ir.Node]) -> None:
    fixed: dict[ir.Value, None] = {}
    for node in model.graph:
        known = all(value in fixed or constant(value) is not None for value in reads(node))
        if known and not (node.op_type.startswith(_NOT_FIXED) or subgraphs(node)):
            fixed |= dict.fromkeys(node.outputs)
    if ends := [value for value in fixed if constant(value) is None and _is_worth_storing(value)]:
        _store(model, ends)
    for node in nodes:
        if node.op_type in ("Add", "Pad") and _adds_nothing(node):
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]


def _store(model: ir.Model, values: list[ir.Value]) -> None:
    with suppress(Exception):  # ONNX Runtime lacks a node, which then stays as it is.
        with as_file(extracted(model, [], values)) as file:
            arrays = run_onnx(file, {})
        for value in values:
            stored = add_constant(model.graph, f"{value.name}_folded", arrays[value.name or ""])
            value.replace_all_uses_with(stored)


def _is_worth_storing(value: ir.Value) -> bool:
    """Only where it meets the data, and unless it is a small thing spread over a large shape."""
    shape, is_float = static_shape(value), value.dtype and value.dtype.is_floating_point()
    if shape is None or value.is_graph_output() or (is_float and value.dtype != FP32):
        return False
    meets_data = any(depends_on_data(*node.inputs) for node in value.consumers())
    return meets_data and math.prod(shape) <= _MOST_VALUES


def _adds_nothing(node: ir.Node) -> bool:
    """As a mask does that hides nothing."""
    first, result, amounts = node.inputs[0], node.outputs[0], constant_input(node, 1)
    if first is None or amounts is None or amounts.any() or result.is_graph_output():
        return False
    return static_shape(result) is not None and static_shape(first) == static_shape(result)
