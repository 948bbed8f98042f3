"""MaxUnpool, which puts pooled values back where their indices say, among zeros.

The repair is a scatter, at any sizes. With `output_shape`, the indices count through that shape,
as in ONNX Runtime and torch. If one index comes with different values, the engine may keep any of
them, as torch does on a GPU. Up to onnx 1.23, ONNX's own test has them count through the usual
shape, so beside such an onnx it declines another `output_shape`, unless the graph finds the indices
itself.
"""

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import OLDER_ONNX, is_standard
from labkit.graph.expressions import Term
from labkit.graph.pooling import windows
from labkit.graph.sizes import contents, folded, size_of
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    return "TensorRT has no MaxUnpool." if is_standard(node, "MaxUnpool") else None


def _unpool(node: ir.Node, x: Term, indices: Term, shape: Term | None = None) -> Term:
    writer = x.writer
    image = [
        (size_of(x, w.axis) - 1) * w.stride + (w.kernel - w.before - w.after) for w in windows(node)
    ]
    usual = folded(writer.op("Concat", size_of(x, 0), size_of(x, 1), *image, axis=0))
    ours, its = contents(usual), contents(shape := shape or usual)
    differs = ours is not None and its is not None and (ours != its).any()
    if OLDER_ONNX and differs and indices.value.producer() is None:
        raise RewriteError(
            "has an output_shape that this onnx release and ONNX Runtime read differently. Install "
            "onnx 1.24, in which they agree"
        )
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
