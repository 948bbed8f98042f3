"""uint8 values, carried as fp32."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import (
    constant,
    depends_on_data,
    fed_inputs,
    is_standard,
    remove_dead_nodes,
)
from labkit.graph.precision.casts import FP32, add_weight, cast_before, cast_node, cast_output
from labkit.graph.rules.quantized import UINT8, is_integer_operator, only_moves
from labkit.graph.rules.rule import Rule

# What only reads the numbers, and gives the same from either type.
_READS = {
    *("Cast", "Shape", "Size", "ArgMax", "ArgMin"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


def _handles_uint8(node: ir.Node) -> bool:
    """Whether the node does more with uint8 than to cast an input or an output of the graph."""
    if not is_standard(node) or node.op_type.startswith("Constant") or _quantized(node):
        return False
    reads = [value for value in node.inputs if value is not None and value.dtype == UINT8]
    makes = [value for value in node.outputs if value.dtype == UINT8]
    if node.op_type != "Cast":
        return bool(reads or makes)
    at_border = all(v.is_graph_input() for v in reads) and all(not v.uses() for v in makes)
    others = {value.dtype for value in (*node.inputs, *node.outputs) if value} - {UINT8}
    return bool(reads or makes) and not (at_border and others <= {FP32, ir.DataType.FLOAT16})


def _quantized(node: ir.Node) -> bool:
    """An operator on codes, or a lookup of weights for one. Other rules tell of those."""
    if only_moves(node) and not depends_on_data(node.inputs[0]):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        return bool(readers) and all(map(_quantized, readers))
    return node.op_type.endswith("uantizeLinear") or is_integer_operator(node)


def repair(model: ir.Model) -> None:
    """Rewrite a flattened graph in place. Its inputs and outputs keep their types."""
    graph = model.graph
    nodes = UINT8_INSIDE.nodes_in(model)
    for node in nodes:
        if obstacle := _obstacle(node):
            raise RewriteError(f"node {node.name!r} {obstacle}, which fp32 would not do alike")
    carried = {v: cast_before(graph[0], v, FP32) for v in fed_inputs(graph) if v.dtype == UINT8}
    for node in nodes:
        for slot, value in enumerate(node.inputs):
            if value is not None and value.dtype == UINT8:
                if value not in carried:
                    carried[value] = _as_fp32_constant(value, graph)
                node.replace_input_with(slot, carried[value])
        for value in node.outputs:
            if value.dtype == UINT8:
                value.type = ir.TensorType(FP32)
                if node.op_type == "Cast" and (source := node.inputs[0]):
                    # A cast to uint8 drops the fraction, as one to int32 does.
                    node.replace_input_with(0, cast_before(node, source, ir.DataType.INT32))
                    node.attributes["to"] = ir.AttrInt64("to", FP32)
                if value in graph.outputs:
                    cast_output(graph, value, cast_node(value, UINT8))
    remove_dead_nodes(model)
    passes.NameFixPass()(model)


def _obstacle(node: ir.Node) -> str | None:
    source = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
    if node.op_type == "Cast" and source and source.is_integer() and source != UINT8:
        return "wraps whole numbers around at 256"
    alike = only_moves(node) or node.op_type in _READS
    return None if alike else f"computes {node.op_type} in uint8"


def _as_fp32_constant(value: ir.Value, graph: ir.Graph) -> ir.Value:
    if (tensor := constant(value)) is None:
        raise RewriteError(f"the uint8 value {value.name!r} comes from a node that must keep it so")
    return add_weight(graph, value, tensor.numpy(), FP32)


UINT8_INSIDE = Rule(
    code="uint8-inside",
    meaning="""uint8 anywhere but in a cast at an input or an output. The repair carries the values
    as fp32, if they are only moved or compared. Arithmetic would wrap around differently, so it is
    not repaired.""",
    when=_handles_uint8,
    message="{node.op_type} works on uint8, which TensorRT has only for inputs and outputs.",
    repair=repair,
    opset=1,
    fix="Cast a uint8 input to float before anything else, and cast to uint8 last.",
)
