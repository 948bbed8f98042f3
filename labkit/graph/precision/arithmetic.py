"""How much arithmetic each node does, to say what share of it a conversion has left in fp32."""

import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import is_standard, static_shape, subgraphs, values_of

_ONLY_MOVE = {
    *("Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Dropout", "Expand", "Flatten"),
    *("Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape", "Shape", "Size"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def share_of(model: ir.Model, names: Collection[str], seen: Mapping[str, Activation]) -> float:
    """The part of the float arithmetic that these nodes do. In a graph with none, moving counts.

    A product counts its multiplications, and any other node the elements of its largest tensor.
    """
    nodes = [
        node
        for node in model.graph.all_nodes()
        if not subgraphs(node)
        and any(v.dtype and v.dtype.is_floating_point() for v in values_of(node))
    ]
    working = [node for node in nodes if node.op_type not in _ONLY_MOVE] or nodes
    counts = {node.name: operations(node, seen) for node in working}
    total = sum(counts.values())
    return sum(count for name, count in counts.items() if name in names) / total if total else 1.0


def operations(node: ir.Node, seen: Mapping[str, Activation]) -> int:
    def shape(value: ir.Value) -> tuple[int, ...]:
        found = seen.get(value.name or "")
        return found.shape if found else static_shape(value) or (1,)

    shapes = [shape(value) or (1,) for value in values_of(node)]
    sizes, made = list(map(math.prod, shapes)), math.prod(shape(node.outputs[0]))
    if is_standard(node, "Conv", "ConvTranspose"):
        return (made if node.op_type == "Conv" else sizes[0]) * math.prod(shapes[1][1:])
    if is_standard(node, "MatMul", "Gemm"):
        return made * shapes[0][0 if node.attributes.get_int("transA") else -1]
    if is_standard(node, "Einsum") and len(node.inputs) == 2:  # Exact for a product of matrices.
        return max(*sizes, math.isqrt(sizes[0] * sizes[1] * made))
    if is_standard(node, "LSTM", "GRU", "RNN"):
        return math.prod(shapes[0][:2]) * (sizes[1] + sizes[2])
    if is_standard(node, "Attention"):
        return (sizes[0] + made) * shapes[1][-2 if len(shapes[1]) > 1 else 0]
    return max(sizes)
