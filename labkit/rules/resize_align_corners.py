"""A Resize by `scales` with `align_corners`, where a size times its scale is not whole.

Up to onnx 1.23, ONNX's definition aligns the corners on that fractional length. TensorRT rounds it
down first, and so do ONNX Runtime, torch and onnx 1.24. So this is a finding only beside an older
onnx, and never for a node as torch writes it. No rewrite can keep both meanings.
"""

import onnx_ir as ir

from labkit.graph.analysis import OLDER_ONNX, is_standard
from labkit.graph.resize import constant_scales, transformation
from labkit.graph.sizes import fixed_size
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if not OLDER_ONNX or not is_standard(node, "Resize") or transformation(node) != "align_corners":
        return None
    if node.attributes.get_string("nearest_mode") == "floor":  # torch writes it in every mode.
        return None
    # Only a whole scale gives a whole length at any size.
    scales = constant_scales(node).items()
    if any((fixed_size(node.inputs[0], axis) or 1) * scale % 1 for axis, scale in scales):
        return "TensorRT and this onnx release align this Resize's corners on different lengths."
    return None


rule = Rule(
    code="resize-align-corners",
    stage="miscomputed",
    match=match,
    fix="Give the Resize sizes in the place of scales, or install onnx 1.24, which agrees with "
    "TensorRT.",
    example="""g (float[1,1,4,4] x) => (float[1,1,2,2] y) <float[4] scales = {1, 1, 0.6, 0.6}>
        { y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", scales) }
        """,
)
