"""A SpaceToDepth in CRD mode, as torch's `pixel_unshuffle` orders channels. TensorRT uses DCR.

The repair is a transposition between two reshapes.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    asks = is_standard(node, "SpaceToDepth") and node.attributes.get_string("mode") == "CRD"
    return "TensorRT ignores this SpaceToDepth's mode, and mixes up its channels." if asks else None


def _unshuffle(node: ir.Node, x: Term) -> Term:
    block, reshape = node.attributes["blocksize"].as_int(), x.writer.reshape
    batch, channels, rows, columns = x.sizes(0, 1), x.sizes(1, 2), x.sizes(2, 3), x.sizes(3, 4)
    blocks = reshape(x, batch, channels, rows / block, block, columns / block, block)
    ordered = blocks.transpose(0, 1, 3, 5, 2, 4)
    return reshape(ordered, batch, channels * block**2, rows / block, columns / block)


rule = Rule(
    code="space-to-depth-mode",
    stage="miscomputed",
    match=match,
    formula=_unshuffle,
    fix="Export at an earlier opset, or build with labkit.build_engine, which rewrites it.",
    example="""<ir_version: 10, opset_import: ["" : 28]>
        g (float[1,3,4,6] x) => (float[1,12,2,3] y)
        { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }""",
)
