"""Spellings of linear layers and of what follows them."""

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import WIDE, depends_on_data, static_shape
from labkit.graph.expressions import FP32, Term, constant_input, replace_nodes
from labkit.graph.precision.casts import add_constant

# x * sigmoid(x * (a + b x² + c x⁴)) is within 2.6e-5 of GELU, which is less than fp16 rounds by.
_GELU = 1.59501578, 0.0740112935, -0.000703033957
_GELU_IS_STRAIGHT = 6
_VOCABULARY = 1 << 14


def sole_reader(node: ir.Node, op_type: str) -> ir.Node | None:
    """The one node that reads this one's result, if it is of that type."""
    readers = node.outputs[0].consumers()
    alone = len(readers) == 1 and not node.outputs[0].is_graph_output()
    return readers[0] if alone and readers[0].op_type == op_type else None


def vector_beside(node: ir.Node | None, size: int) -> tuple[int, np.ndarray] | None:
    """The slot and the values of an input that is a constant with so many values in a row."""
    for slot in (1, 0) if node else ():
        if (vector := constant_input(node, slot)) is not None and vector.shape == (size,):  # type: ignore[arg-type]
            return slot, vector
    return None


def linear_layers(nodes: list[ir.Node]) -> dict[ir.Node, ir.Node]:
    """The Add of each MatMul that has weights and a bias."""
    found, free = dict[ir.Node, ir.Node](), set(nodes)
    for node in nodes:
        weight = constant_input(node, 1) if node.op_type == "MatMul" else None
        add = sole_reader(node, "Add")
        if weight is None or weight.ndim != 2 or add is None:
            continue
        if add in free and vector_beside(add, weight.shape[1]):
            found[node] = add
    return found


def fold_scales(model: ir.Model, nodes: list[ir.Node]) -> None:
    """A layer scale goes into the weights before it, unless that would make them too small."""
    for product, add in linear_layers(nodes).items():
        weight, scaling = constant_input(product, 1), sole_reader(add, "Mul")
        assert weight is not None
        scale, bias = (vector_beside(node, weight.shape[1]) for node in (scaling, add))
        if not (scaling and scale and bias) or scaling.outputs[0].is_graph_output():
            continue
        if scaling not in nodes:  # It has to stay in fp32.
            continue
        if np.median(np.abs(weight * scale[1])) > np.finfo(np.float16).smallest_normal:
            for node, slot, values in ((product, 1, weight), (add, *bias)):
                scaled = add_constant(model.graph, f"{node.name}_scaled", values * scale[1])
                node.replace_input_with(slot, scaled)
            scaling.outputs[0].replace_all_uses_with(add.outputs[0])


def cheap_gelu(model: ir.Model, nodes: list[ir.Node]) -> None:
    """An erf takes longer than the product before it."""

    def formula(node: ir.Node, x: Term) -> Term:
        near = x.clamp(-_GELU_IS_STRAIGHT, _GELU_IS_STRAIGHT)
        square = near * near
        y = x * (x * ((square * _GELU[2] + _GELU[1]) * square + _GELU[0])).apply("Sigmoid")
        x.writer.nodes[-1].name = node.name
        return y

    exact = (node for node in nodes if node.attributes.get_string("approximate", "none") == "none")
    replace_nodes(model, [node for node in exact if node.op_type == "Gelu"], formula)


def sum_in_fp32(model: ir.Model, nodes: list[ir.Node]) -> None:
    """TensorRT-RTX sums in the type of what follows a product, so the bias is made fp32."""

    def convolution(node: ir.Node, x: Term, weight: Term, bias: Term) -> Term:
        y = x.writer.op("Conv", x, weight, **dict(node.attributes))  # type: ignore[arg-type]
        x.writer.nodes[-1].name = node.name
        along_channels = bias.known("bias").reshape(-1, *[1] * (len(weight.shape) - 2))
        return wide_sum(y, x.writer.constant(along_channels, FP32))

    def gemm(node: ir.Node, x: Term, weight: Term, bias: Term | None = None) -> Term:
        width = (static_shape(weight.value) or ())[1 - node.attributes.get_int("transB", 0)]
        y = x.writer.op("Gemm", x, weight, **dict(node.attributes))  # type: ignore[arg-type]
        x.writer.nodes[-1].name = node.name
        return wide_sum(y, _next_to_nothing(x, width) if bias is None else bias)

    def linear(node: ir.Node, *both: Term) -> Term:
        product = products[node]
        x, weight = map(both[0].writer.read, product.inputs)
        depth, width = static_shape(weight.value) or ()
        bias = _next_to_nothing(x, width)
        if node is not product:
            bias = next(each for each in both if each.value is not product.outputs[0])
        rows = x.writer.reshape(x, -1, depth)  # With more axes, the sums stay as they were.
        if width >= _VOCABULARY and (matrix := _matrix(weight.value)) is not None:
            # Over a range of sizes this one sums in fp16 all the same. What all logits share is
            # most of those sums, so it goes round them.
            shared = matrix.mean(1, keepdims=True)
            bias = wide_sum(rows @ x.writer.constant(shared, FP32), bias)
            weight = x.writer.constant(matrix - shared, FP32)
        y = rows @ weight
        x.writer.nodes[-1].name, product.name = product.name, None
        return x.writer.reshape(
            wide_sum(y, bias),
            *(size or x.sizes(i, i + 1) for i, size in enumerate(x.shape[:-1])),
            width,
        )

    ranked = [node for node in nodes if all(v and v.shape is not None for v in node.inputs)]
    products = {add: product for product, add in linear_layers(ranked).items()}
    weighted = [node for node in ranked if _has_weights(node) and node not in products.values()]
    products |= {node: node for node in weighted if node.op_type == "MatMul"}
    replace_nodes(model, [node for node in weighted if node.op_type == "Gemm"], gemm)
    replace_nodes(model, list(products), linear)
    biased = [n for n in ranked if n.op_type == "Conv" and constant_input(n, 2) is not None]
    replace_nodes(model, biased, convolution)


def _has_weights(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_float("beta", 1) != 1:
        return False
    x, weight = node.inputs[:2]
    assert x is not None and weight is not None
    is_matrix = len(static_shape(weight) or ()) == 2
    return is_matrix and depends_on_data(x) and not depends_on_data(weight)


def _matrix(weight: ir.Value) -> np.ndarray | None:
    """A head that is tied to the embedding reads that through a Transpose."""
    if (tensor := ir.convenience.get_const_tensor(weight)) is not None:
        return tensor.numpy()
    node = weight.producer()
    if node is None or node.op_type != "Transpose" or node.attributes.get_ints("perm") == (0, 1):
        return None
    table = constant_input(node, 0)
    return None if table is None else table.T


def _next_to_nothing(beside: Term, width: int) -> Term:
    """The bias of a layer that has none. TensorRT could drop a sum with zeros."""
    return beside.writer.constant(np.linspace(1e-30, 2e-30, width), FP32)


def wide_sum(product: Term, bias: Term) -> Term:
    result = product + bias
    product.writer.nodes[-1].metadata_props[WIDE] = "true"
    return result
