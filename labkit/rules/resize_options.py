"""A Resize that crops, keeps the aspect ratio, is `half_pixel_symmetric`, is on integers, or
interpolates along more than the last three axes (two, if it is cubic).

The repair gathers and weighs pixels along each axis in turn. The sizes and the roi may be dynamic.
It declines to interpolate between integers.
"""

import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.graph.resize import constant_scales, resize, transformation
from labkit.graph.sizes import fixed_size
from labkit.rules.rule import Rule

_MOST_AXES = {"linear": 3, "cubic": 2}


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "Resize") or (x := node.inputs[0]) is None:
        return None
    if (how := transformation(node)) in ("half_pixel_symmetric", "tf_crop_and_resize"):
        return f"TensorRT's Resize has no {how}."
    if node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return "TensorRT's Resize cannot keep the aspect ratio."
    if x.dtype in (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL):
        return "TensorRT resizes neither integers nor booleans."
    mode = node.attributes.get_string("mode", "nearest")
    if mode in _MOST_AXES and any(axis < -_MOST_AXES[mode] for axis in _changed_axes(node, x)):
        return f"TensorRT's {mode} Resize takes only the last {_MOST_AXES[mode]} axes."
    scales = node.inputs[2] if len(node.inputs) == 3 else None
    if scales and constant(scales) is None and "axes" in node.attributes:
        return "TensorRT's Resize takes `axes` only with scales that are constants."
    return None


def _changed_axes(node: ir.Node, x: ir.Value) -> list[int]:
    """Those that are known to change, counted from the end."""
    axes = range(-len(x.shape or ()), 0)
    sizes = {axis: (fixed_size(x, axis), fixed_size(node.outputs[0], axis)) for axis in axes}
    changed = [axis for axis, (old, new) in sizes.items() if old and new and old != new]
    scales = constant_scales(node) if axes else {}
    return changed + [axes[axis] for axis, scale in scales.items() if scale != 1]


rule = Rule(
    code="resize-options",
    match=match,
    formula=resize,
    fix="Use the repaired model, or resize floats along their last axes to sizes that you give.",
    example="""g (float[1,1,4,6] x) => (float[1,1,6,9] y) <int64[2] sizes = {9, 9}>
        { y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", sizes) }""",
)
