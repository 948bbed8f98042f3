"""MaxUnpool, which puts pooled values back where their indices say, among zeros.

The repair is a scatter, at any sizes. With `output_shape`, the indices count through that shape,
as in ONNX Runtime and torch. If one index comes with different values, the engine may keep any of
them, as torch does on a GPU.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term
from labkit.graph.pooling import windows
from labkit.graph.sizes import folded, size_of
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    return "TensorRT has no MaxUnpool." if is_standard(node, "MaxUnpool") else None


def _unpool(node: ir.Node, x: Term, indices: Term, shape: Term | None = None) -> Term:
    writer = x.writer
    if shape is None:
        image = [
            (size_of(x, w.axis) - 1) * w.stride + (w.kernel - w.before - w.after)
            for w in windows(node)
        ]
        shape = folded(writer.op("Concat", size_of(x, 0), size_of(x, 1), *image, axis=0))
    count = shape.take([0])
    for axis in range(1, 2 + len(windows(node))):
        count *= shape.take([axis])
    zeros = writer.constant([0], x.dtype).apply("Expand", folded(count))
    flat = zeros.apply("ScatterND", writer.reshape(indices, -1, 1), writer.reshape(x, -1))
    return writer.reshape(flat, shape)


rule = Rule(
    code="max-unpool",
    match=match,
    formula=_unpool,
    fix="Use the repaired model, or write the unpooling as a scatter into zeros.",
    example="""g (float[1,1,2,2] x) => (float[1,1,4,4] y) <int64[1,1,2,2] at = {5, 2, 8, 15}>
        { y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at) }""",
)
