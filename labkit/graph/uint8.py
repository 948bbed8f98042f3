"""TensorRT takes uint8 only at a graph's inputs and outputs. This carries it as fp32 in between."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import constant, fed_inputs, is_standard, remove_dead_nodes
from labkit.graph.widen import FP32, cast_node, take_name

UINT8 = ir.DataType.UINT8
_QUANTIZED = (
    "Quantize",
    "Dequantize",
    "DynamicQuantize",
    "QLinear",
    "MatMulInteger",
    "ConvInteger",
)
# What gives the same numbers in either type. Arithmetic does not: uint8 wraps and truncates.
_EXACT = {
    *("Cast", "Concat", "Constant", "DepthToSpace", "Expand", "Flatten", "Identity", "Pad"),
    *("Gather", "GatherElements", "GatherND", "Reshape", "Shape", "Size", "Slice", "SpaceToDepth"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where", "ArgMax", "ArgMin", "Clip"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"),
}


def handles_uint8(node: ir.Node) -> bool:
    """Whether the node does more with uint8 than to cast an input or an output of the graph."""
    if not is_standard(node) or node.op_type.startswith((*_QUANTIZED, "Constant")):
        return False
    reads = [value for value in node.inputs if value is not None and value.dtype == UINT8]
    makes = [value for value in node.outputs if value.dtype == UINT8]
    if node.op_type != "Cast":
        return bool(reads or makes)
    at_border = all(v.is_graph_input() for v in reads) and all(not v.uses() for v in makes)
    others = {value.dtype for value in (*node.inputs, *node.outputs) if value} - {UINT8}
    return bool(reads or makes) and not (at_border and others <= {FP32, ir.DataType.FLOAT16})


def carry_uint8_as_fp32(model: ir.Model) -> None:
    """Rewrite a flattened graph in place. Its inputs and outputs keep their types."""
    graph = model.graph
    nodes = [node for node in graph.all_nodes() if handles_uint8(node)]
    for node in nodes:
        if obstacle := _obstacle(node):
            raise RewriteError(f"node {node.name!r} {obstacle}, which fp32 would not do alike")
    carried: dict[ir.Value, ir.Value] = {}
    for given in fed_inputs(graph):
        if given.dtype == UINT8:
            graph.insert_before(graph[0], cast := cast_node(given, FP32))
            carried[given] = cast.outputs[0]
    for node in nodes:
        assert node.graph is not None
        for slot, value in enumerate(node.inputs):
            if value is not None and value.dtype == UINT8:
                if value not in carried:
                    carried[value] = _as_fp32_constant(value, graph)
                node.replace_input_with(slot, carried[value])
        for value in node.outputs:
            if value.dtype == UINT8:
                value.type = ir.TensorType(FP32)
                if node.op_type == "Cast":
                    _truncate(node)
                _restore_output(value, graph)
    remove_dead_nodes(model)
    passes.NameFixPass()(model)


def _obstacle(node: ir.Node) -> str | None:
    source = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
    if node.op_type == "Cast" and source and source.is_integer() and source != UINT8:
        return "wraps whole numbers around at 256"
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest":
        return None
    return None if node.op_type in _EXACT else f"computes {node.op_type} in uint8"


def _as_fp32_constant(value: ir.Value, graph: ir.Graph) -> ir.Value:
    if (tensor := constant(value)) is None:
        raise RewriteError(f"the uint8 value {value.name!r} comes from a node that must keep it so")
    name = f"{value.name}_fp32"
    copy = ir.val(name, const_value=ir.tensor(tensor.numpy().astype(np.float32), name=name))
    graph.register_initializer(copy)
    return copy


def _truncate(cast: ir.Node) -> None:
    """A cast to uint8 drops the fraction, as one to int32 does."""
    assert cast.graph is not None and cast.inputs[0] is not None
    cast.graph.insert_before(cast, whole := cast_node(cast.inputs[0], ir.DataType.INT32))
    cast.replace_input_with(0, whole.outputs[0])
    cast.attributes["to"] = ir.AttrInt64("to", FP32)


def _restore_output(value: ir.Value, graph: ir.Graph) -> None:
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.append(cast := cast_node(value, UINT8))
            take_name(cast.outputs[0], value)
            graph.outputs[index] = cast.outputs[0]
