"""Pooling with `ceil_mode` that TensorRT builds and gets wrong. It keeps a last window that starts
in the padding, which ONNX Runtime and torch drop. And with `count_include_pad`, it divides a window
that reaches past the padding by its whole size.

The repair is the same pooling with more padding in the place of `ceil_mode`, and is right at any
size. Nodes that TensorRT gets right at every size that they can have are left alone.
"""

import itertools

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import INT64, Term
from labkit.graph.pooling import POOLS, Window, windows
from labkit.graph.sizes import fixed_size
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if not is_standard(node, *POOLS) or not node.attributes.get_int("ceil_mode"):
        return None
    # Before opset 22 ONNX infers TensorRT's sizes, so after one such node no size is sure.
    earlier = itertools.takewhile(lambda other: other is not node, node.graph or ())
    sure = not any(_keeps_a_window(other, sure=True) for other in earlier)
    if _keeps_a_window(node, sure):
        return "With ceil_mode, TensorRT can keep a last window that starts in the padding."
    if node.attributes.get_int("count_include_pad") and any(
        window.ceil_mode and (size + window.before + window.after - window.span) % window.stride
        for window, size in _possible_sizes(node, sure)
    ):
        return "With ceil_mode, TensorRT's average can count places that lie beyond the padding."
    return None


def _keeps_a_window(node: ir.Node, sure: bool) -> bool:
    return is_standard(node, *POOLS) and any(
        window.ceil_mode
        and window.count(size, window.after + window.stride - 1) != window.count(size)
        for window, size in _possible_sizes(node, sure)
    )


def _possible_sizes(node: ir.Node, sure: bool) -> list[tuple[Window, int]]:
    """Of a dynamic size, only its remainder by the stride matters."""
    pairs = []
    for window in windows(node):
        size = fixed_size(node.inputs[0], window.axis) if sure else None
        pairs += [(window, each) for each in ([size] if size else range(window.stride))]
    return pairs


def _pad_instead(node: ir.Node, x: Term) -> list[Term]:
    _forget_wrong_sizes(node)
    axes = windows(node)
    before, after = [w.before for w in axes], [w.overhang for w in axes]
    if node.attributes.get_int("count_include_pad"):  # Zeros for the padding that counts.
        if any(pads := [0, 0, *before, 0, 0, *(w.after for w in axes)]):
            x = x.apply("Pad", x.writer.constant(pads))
        before, after = [0] * len(axes), [w.overhang - w.after for w in axes]
    replaced = ("auto_pad", "ceil_mode", "count_include_pad", "pads")
    kept = {name: value for name, value in node.attributes.items() if name not in replaced}
    dtypes = [x.dtype, INT64][: len(node.outputs)]
    return x.writer.ops(node.op_type, [x], dtypes, pads=before + after, **kept)


def _forget_wrong_sizes(node: ir.Node) -> None:
    """If ONNX has counted the extra window, the sizes from here on have to be inferred anew."""
    x, y = node.inputs[0], node.outputs[0]
    sizes = ((w, fixed_size(x, w.axis), fixed_size(y, w.axis)) for w in windows(node))
    if node.graph and any(old and new and w.count(old) != new for w, old, new in sizes):
        for later in itertools.dropwhile(lambda other: other is not node, node.graph.all_nodes()):
            for value in later.outputs:
                value.shape = value.shape and ir.Shape([None] * len(value.shape))


rule = Rule(
    code="pool-ceil-mode",
    stage="miscomputed",
    match=match,
    formula=_pad_instead,
    opset=11,
    fix="Build with labkit.build_engine, which rewrites it, or pad in the place of ceil_mode.",
    example="""g (float[1,2,5,5] x) => (float[1,2,3,3] y)
        { y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x) }
        """,
)
