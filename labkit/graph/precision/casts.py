"""Putting casts and retyped constants into a graph."""

import numpy as np
import onnx_ir as ir

FP32, FP16, BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
HALVES = {"fp16": FP16, "bf16": BF16}
_SUFFIXES = {FP32: "fp32", FP16: "fp16", BF16: "bf16"}


def cast_before(node: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`value` in that type, from a new Cast just before `node`."""
    node.prepend(cast := cast_node(value, dtype))
    return cast.outputs[0]


def cast_output(graph: ir.Graph, value: ir.Value, cast: ir.Node) -> None:
    """Where `value` is an output, the result of `cast` takes its place and its name."""
    if cast.graph is None:
        graph.append(cast)
    cast.outputs[0].name, value.name = value.name, f"{value.name}_inside"
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = cast.outputs[0]


def cast_node(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    name = f"{value.name}_to_{_SUFFIXES.get(dtype, dtype.name.lower())}"
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)


def add_weight(graph: ir.Graph, like: ir.Value, array: np.ndarray, dtype: ir.DataType) -> ir.Value:
    """`array` as a new weight of that type, named after `like`."""
    name = f"{like.name}_{_SUFFIXES[dtype]}"
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array, dtype.numpy()), name=name)
    graph.register_initializer(weight := ir.val(name, const_value=tensor))
    return weight
