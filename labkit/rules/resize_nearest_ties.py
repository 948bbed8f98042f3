"""A nearest Resize in which a position falls exactly between two choices of pixel. TensorRT
multiplies by a rounded ratio where ONNX Runtime divides, and so can take the other pixel.

The repair gathers the pixels by their indices. It leaves alone torch's own form, `asymmetric` with
`floor`, and sizes and scales at which both take the same pixels.
"""

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.resize import ROUNDINGS, constant_scales, resize, transformation
from labkit.graph.sizes import fixed_size
from labkit.rules.rule import Rule

_SHIFTS = {"half_pixel": 0.5, "pytorch_half_pixel": 0.5, "asymmetric": 0.0, "align_corners": 0.0}
_ANY_SIZE = 4096  # Stands for a dynamic size: by a constant scale, ties recur along the axis.


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "Resize") or len(node.inputs) < 3:  # Opset 10 has only torch's form.
        return None
    get, how = node.attributes.get_string, transformation(node)
    rounding = get("nearest_mode", "round_prefer_floor")
    if get("mode", "nearest") != "nearest" or (how, rounding) == ("asymmetric", "floor"):
        return None
    if how not in _SHIFTS or get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None  # TensorRT refuses these.
    axes = _fixed_axes(node, how)
    if axes is not None and not any(_differs(how, rounding, *axis) for axis in axes):
        return None
    return "Where a position is a tie, TensorRT's nearest Resize can take the other pixel."


def _fixed_axes(node: ir.Node, how: str) -> list[tuple[int, int, float]] | None:
    """The old size, the new one and the scale of each. None if they could be anything."""
    x, y, axes = node.inputs[0], node.outputs[0], []
    if scales := constant_scales(node):
        for axis, scale in scales.items():
            size = fixed_size(x, axis)
            if size is None and how == "align_corners" and scale != 1:
                return None
            size = size or _ANY_SIZE
            axes.append((size, int(np.float32(size) * np.float32(scale)), scale))
        return axes
    if x is None or x.shape is None:
        return None
    for axis in range(len(x.shape)):
        old, new = fixed_size(x, axis), fixed_size(y, axis)
        if old and new:
            axes.append((old, new, new / old))
        elif axis or len(x.shape) < 4:  # Nobody resizes a batch.
            return None
    return axes


def _differs(how: str, rounding: str, size: int, new_size: int, scale: float) -> bool:
    shift, (operator, bias) = _SHIFTS[how], ROUNDINGS[rounding]
    pixel = np.arange(new_size, dtype=np.float32) + shift
    top, bottom = (size - 1, max(new_size - 1, 1)) if how == "align_corners" else (1, scale)
    ratio = np.float32(top) / np.float32(bottom)
    divided = pixel * top / np.float32(bottom) - shift
    multiplied = (pixel.astype(np.float64) * ratio - shift).astype(np.float32)  # Rounded once.
    ours, its = (
        getattr(np, operator.lower())(position + bias).clip(0, size - 1)
        for position in (divided, multiplied)
    )
    return bool((ours != its).any())


rule = Rule(
    code="resize-nearest-ties",
    stage="miscomputed",
    match=match,
    formula=resize,
    opset=12,
    fix="Build with labkit.build_engine, which rewrites it, or resize by a power of two.",
    example="""g (float[1,2,4,8] x) => (float[1,2,12,24] y) <float[4] scales = {1, 1, 3, 3}>
        { y = Resize<nearest_mode="ceil">(x, "", scales) }""",
)
