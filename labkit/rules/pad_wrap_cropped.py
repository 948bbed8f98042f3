"""A Pad that wraps at one end of an axis and crops the other. TensorRT wraps round to what is cut.

The repair crops first, and then wraps. Pads that are computed when the model runs are not examined.
"""

import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.graph.expressions import Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    wraps = is_standard(node, "Pad") and node.attributes.get_string("mode") == "wrap"
    if not (wraps and (value := node.inputs[1]) and (pads := constant(value))):
        return None
    before, after = pads.numpy().reshape(2, -1)
    message = "This Pad crops an axis that it wraps, and TensorRT pads with the cropped values."
    return message if (before * after < 0).any() else None


def _crop_then_wrap(
    node: ir.Node, x: Term, pads: Term, _: Term | None = None, axes: Term | None = None
) -> Term:
    writer, amounts = x.writer, pads.known("pads")
    cropped = writer.op("Pad", x, writer.constant(amounts.clip(max=0)), None, axes)
    return writer.op("Pad", cropped, writer.constant(amounts.clip(min=0)), None, axes, mode="wrap")


rule = Rule(
    code="pad-wrap-cropped",
    stage="miscomputed",
    match=match,
    formula=_crop_then_wrap,
    fix="Crop in a step of its own, or build with labkit.build_engine, which does.",
    example='g (float[4] x) => (float[5] y) <int64[2] p = {-1, 2}> { y = Pad<mode="wrap">(x, p) }',
)
