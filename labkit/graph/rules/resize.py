"""Resize, and its rewrite one axis at a time.

Positions are fp32 and follow ONNX Runtime step by step, so that both break a tie alike.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import OLDER_ONNX, constant
from labkit.graph.expressions import (
    FP32,
    INT32,
    INT64,
    Term,
    constant_input,
    contents,
    count_to,
    fixed_size,
    folded,
    require_modest,
    size_of,
    total,
    trailing,
)
from labkit.graph.rules.rule import Rule

Divide = Callable[[Term, Term], Term]
MOST_TAPS = 40  # A wider filter is a matrix, since each tap takes five nodes.
ROUNDINGS = {  # Each nearest_mode, as an operator and what is added before it.
    "round_prefer_floor": ("Ceil", -0.5),
    "round_prefer_ceil": ("Floor", 0.5),
    "floor": ("Floor", 0.0),
    "ceil": ("Ceil", 0.0),
}
_SHIFTS = {"half_pixel": 0.5, "pytorch_half_pixel": 0.5, "asymmetric": 0.0, "align_corners": 0.0}
_ANY_SIZE = 4096  # Stands for a dynamic size: by a constant scale, ties recur along the axis.


@dataclass(frozen=True)
class _Axis:
    index: int
    size: Term
    new_size: Term
    scale: Term
    crop: tuple[Term, Term] | None


def transformation(node: ir.Node) -> str:
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def constant_scales(node: ir.Node) -> dict[int, float]:
    """By axis, counted from the end unless the node's `axes` say otherwise. Empty if not given."""
    scales = constant_input(node, 2)
    factors = [] if scales is None else scales.tolist()
    axes = node.attributes.get_ints("axes") or range(-len(factors), 0)
    return dict(zip(axes, factors, strict=False))


def resize(
    node: ir.Node,
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
) -> Term:
    nearest = node.attributes.get_string("mode", "nearest") == "nearest"
    if not nearest and not x.dtype.is_floating_point():
        raise RewriteError(f"interpolates {x.dtype}, and ONNX does not say how that is rounded")
    if sizes and fixed_size(sizes.value, 0) == 0:
        sizes = None
    if not (target := sizes or scales):
        raise RewriteError("has neither scales nor sizes")
    listed = node.attributes.get_ints("axes")
    rank = (not listed and fixed_size(target.value, 0)) or len(x.shape)
    indices = [index % rank for index in listed or range(rank)]
    divide = _rounded_quotient if nearest else operator.truediv
    for axis in _resized_axes(node, x, roi, target, indices, divide):
        position = _positions(transformation(node), axis, divide)
        later = rank - 1 - axis.index
        if nearest:
            x = x.take(folded(_nearest(node, position, axis)), axis.index)
        else:
            x = _filter(node, x, position, axis, later)
        if axis.crop:
            outside = (position < 0) | (position > axis.size.cast(FP32) - 1)
            fill = node.attributes.get_float("extrapolation_value", 0.0)
            x = folded(trailing(outside, later)).where(fill, x)
    return x


def _rounded_quotient(top: Term, bottom: Term) -> Term:
    """As the CPU divides, by long division. The GPU's last bit can differ, and that breaks ties."""
    if contents(top) is not None and contents(bottom) is not None:
        return top / bottom
    rest, divisor = ((term * 2.0**31).cast(INT64) for term in (top, bottom))
    divisor = divisor.apply("Max", 1)
    digits = rest / divisor
    rest -= digits * divisor
    for _ in range(3):
        digit = rest * 2**13 / divisor
        digits, rest = digits * 2**13 + digit, rest * 2**13 - digit * divisor
    return (digits * 2 + rest.apply("Min", 1)).cast(FP32) * 2.0**-40


def _resized_axes(
    node: ir.Node, x: Term, roi: Term | None, target: Term, indices: list[int], divide: Divide
) -> list[_Axis]:
    """`target` is the scales or the sizes. Axes that are known to stay as they are are left out."""
    writer, result = x.writer, node.outputs[0]
    old = [size_of(x, index) for index in indices]
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    given = [target.take([place]) for place in range(len(indices))]
    if target.dtype != INT64:
        scales = given
        new = [(n.cast(FP32) * scale).cast(INT64) for n, scale in zip(old, scales, strict=True)]
    elif policy == "stretch":
        # With a dynamic batch the sizes are computed, and only the result's shape has the others.
        stated = [fixed_size(result, index) for index in indices]
        new = [writer.constant([n]) if n else m for n, m in zip(stated, given, strict=True)]
        scales = [divide(m.cast(FP32), n.cast(FP32)) for n, m in zip(old, new, strict=True)]
    else:
        ratios = [divide(m.cast(FP32), n.cast(FP32)) for n, m in zip(old, given, strict=True)]
        scales = [writer.op("Min" if policy == "not_larger" else "Max", *ratios)] * len(old)
        new = [(n.cast(FP32) * scales[0] + 0.5).cast(INT64) for n in old]

    axes = []
    for place, index in enumerate(indices):
        crop = None
        if transformation(node) == "tf_crop_and_resize":
            if roi is None:
                raise RewriteError("crops, and has no roi")
            crop = roi.cast(FP32).take([place]), roi.cast(FP32).take([len(indices) + place])
        same = _is(scales[place], 1) or (index == 0 and _same_batch(x.value, result))
        if not same or (crop and not (_is(crop[0], 0) and _is(crop[1], 1))):
            axes.append(_Axis(index, old[place], new[place], scales[place], crop))
    return sorted(axes, key=lambda axis: axis.index)  # Whole rows are the cheaper to gather.


def _is(term: Term, number: float) -> bool:
    return (array := contents(term)) is not None and array.item() == number


def _same_batch(x: ir.Value, y: ir.Value) -> bool:
    """Other axes' names prove nothing: people call both heights "height"."""
    if x.shape is None or y.shape is None or len(x.shape) < 4:
        return False
    return x.shape.is_dynamic(0) and not x.shape.is_unknown_dim(0) and x.shape[0] == y.shape[0]


def _positions(how: str, axis: _Axis, divide: Divide) -> Term:
    """Where in the input each new pixel lies."""
    pixel = count_to(axis.new_size).cast(FP32)
    size, new_size, scale = axis.size.cast(FP32), axis.new_size.cast(FP32), axis.scale
    gaps = (new_size - 1).apply("Max", 1)
    shifted = divide(pixel + 0.5, scale)
    if axis.crop:
        start, end = axis.crop
        spread = start * (size - 1) + pixel * (end - start) * (size - 1) / gaps
        return (new_size > 1).where(spread, (start + end) * 0.5 * (size - 1))
    if how == "half_pixel":
        return shifted - 0.5
    if how == "pytorch_half_pixel":
        return (new_size > 1).where(shifted - 0.5, 0)
    if how == "half_pixel_symmetric":
        return (size - divide(new_size, scale)) / 2 + shifted - 0.5
    if how == "align_corners":
        return divide(pixel * (size - 1), gaps)
    if how == "asymmetric":
        return divide(pixel, scale)
    if how == "tf_half_pixel_for_nn":
        return shifted
    raise RewriteError(f"has the coordinate transformation {how!r}, which is not ONNX's")


def _nearest(node: ir.Node, position: Term, axis: _Axis) -> Term:
    rounding, shift = ROUNDINGS[node.attributes.get_string("nearest_mode", "round_prefer_floor")]
    return (position + shift).apply(rounding).cast(INT32).clamp(0, axis.size.cast(INT32) - 1)


def _filter(node: ir.Node, x: Term, position: Term, axis: _Axis, later: int) -> Term:
    """`later` is the number of axes after this one."""
    writer, cubic = x.writer, node.attributes.get_string("mode") == "cubic"
    narrowing = writer.constant([1], FP32)
    if node.attributes.get_int("antialias"):
        narrowing = narrowing.apply("Min", axis.scale)
    reach = (writer.constant(1 + cubic, FP32) / narrowing).apply("Ceil").cast(INT64)
    last = axis.size.cast(INT32) - 1
    if axis.crop:  # What lies outside is filled in afterwards.
        position = position.clamp(0, last.cast(FP32))
    floor = position.apply("Floor")
    below, fraction = floor.cast(INT32), position - floor

    def weigh(pixels: Term) -> Term:
        # The whole part of a distance is found in integers, which an fp16 build leaves exact.
        distance = (((pixels - below).cast(FP32) - fraction) * narrowing).apply("Abs")
        if not cubic:
            return (distance * -1 + 1).apply("Relu")
        return _cubic(distance.apply("Min", 2), node.attributes.get_float("cubic_coeff_a", -0.75))

    def column(count: Term) -> Term:
        return trailing(count_to(count).cast(INT32), 1)

    excludes = node.attributes.get_int("exclude_outside")
    if (known := contents(reach)) is not None and (taps := 2 * known.item()) <= MOST_TAPS:
        pixels = column(reach * 2) + (below + (1 - taps // 2))
        inside, weights = pixels.clamp(0, last), weigh(pixels)
        if excludes:
            weights = inside.equals(pixels).where(weights, 0)
        weights = trailing(_normalised(weights).cast(x.dtype), later)
        parts = [
            x.take(folded(inside.take(tap)), axis.index) * folded(weights.take(tap))
            for tap in range(taps)
        ]
        return total(*parts)

    if (elements := contents(axis.size * axis.new_size)) is not None:
        require_modest(elements.item(), "a filter matrix")
    pixels = column(axis.size)
    matrix = weigh(pixels)
    if not excludes:  # Each edge pixel also stands for those beyond it.
        beyond = column(reach) + 1
        matrix += pixels.equals(0).where(weigh(beyond * -1).along("ReduceSum", 0), 0)
        matrix += pixels.equals(last).where(weigh(beyond + last).along("ReduceSum", 0), 0)
    matrix = _normalised(matrix).cast(x.dtype)
    if not later:
        return x @ folded(matrix)
    order = list(range(axis.index + 1 + later))
    order[axis.index], order[-2] = order[-2], order[axis.index]
    return (folded(matrix.transpose(1, 0)) @ x.transpose(*order)).transpose(*order)


def _cubic(distance: Term, a: float) -> Term:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * a
    return (distance < 1).where(near, far)


def _normalised(weights: Term) -> Term:
    return weights / weights.along("ReduceSum", 0)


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


@Rule(
    code="resize-nearest-ties",
    meaning="""A nearest Resize in which a position falls exactly between two choices of pixel.
    TensorRT multiplies by a rounded ratio where ONNX Runtime divides, and so can take the other
    pixel. The repair gathers the pixels by their indices. It leaves alone torch's own form,
    `asymmetric` with `floor`, and sizes and scales at which both take the same pixels.""",
    stage="miscomputed",
    on=("Resize",),
    formula=resize,
    opset=12,
    fix="Build with labkit.build_engine, which rewrites it, or resize by a power of two.",
    example="""g (float[1,2,4,8] x) => (float[1,2,12,24] y) <float[4] scales = {1, 1, 3, 3}>
        { y = Resize<nearest_mode="ceil">(x, "", scales) }""",
)
def resize_nearest_ties(node: ir.Node) -> str | None:
    if len(node.inputs) < 3:  # Opset 10 has only torch's form.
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


RESIZE_ANTIALIAS = Rule(
    code="resize-antialias",
    meaning="""A Resize with `antialias`. Dropping the attribute is no repair: that is another
    filter. The repair applies the filter along each axis in turn, as a weighted sum of gathered
    pixels. A filter that is over 40 pixels wide, or whose width depends on a dynamic size, is a
    product with a matrix instead, and there one inf or NaN spoils its whole channel. It declines
    integer images.""",
    on=("Resize",),
    when=lambda node: node.attributes.get_int("antialias"),
    message="This Resize asks for antialiasing, which TensorRT lacks.",
    formula=resize,
    fix="Resize before the engine. An export with antialias=False has another filter, "
    "so its accuracy has to be measured again.",
)


_MOST_AXES = {"linear": 3, "cubic": 2}


def _changed_axes(node: ir.Node, x: ir.Value) -> list[int]:
    """Those that are known to change, counted from the end."""
    axes = range(-len(x.shape or ()), 0)
    sizes = {axis: (fixed_size(x, axis), fixed_size(node.outputs[0], axis)) for axis in axes}
    changed = [axis for axis, (old, new) in sizes.items() if old and new and old != new]
    scales = constant_scales(node) if axes else {}
    return changed + [axes[axis] for axis, scale in scales.items() if scale != 1]


@Rule(
    code="resize-options",
    meaning="""A Resize that crops, keeps the aspect ratio, is `half_pixel_symmetric`, is on
    integers, or interpolates along more than the last three axes (two, if it is cubic). The repair
    gathers and weighs pixels along each axis in turn. The sizes and the roi may be dynamic. It
    declines to interpolate between integers.""",
    on=("Resize",),
    formula=resize,
    fix="Resize floats along their last axes to sizes that you give.",
)
def resize_options(node: ir.Node) -> str | None:
    if (x := node.inputs[0]) is None:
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


@Rule(
    code="resize-align-corners",
    meaning="""A Resize by `scales` with `align_corners`, where a size times its scale is not whole.
    Up to onnx 1.23, ONNX's definition aligns the corners on that fractional length. TensorRT rounds
    it down first, and so do ONNX Runtime, torch and onnx 1.24. So this is a finding only beside an
    older onnx, and never for a node as torch writes it. No rewrite can keep both meanings.""",
    stage="miscomputed",
    on=("Resize",),
    fix="Give the Resize sizes in the place of scales, or install onnx 1.24, which agrees with "
    "TensorRT.",
    example="""g (float[1,1,4,4] x) => (float[1,1,2,2] y) <float[4] scales = {1, 1, 0.6, 0.6}>
        { y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", scales) }
        """,
)
def resize_align_corners(node: ir.Node) -> str | None:
    if not OLDER_ONNX or transformation(node) != "align_corners":
        return None
    if node.attributes.get_string("nearest_mode") == "floor":  # torch writes it in every mode.
        return None
    # Only a whole scale gives a whole length at any size.
    scales = constant_scales(node).items()
    if any((fixed_size(node.inputs[0], axis) or 1) * scale % 1 for axis, scale in scales):
        return "TensorRT and this onnx release align this Resize's corners on different lengths."
    return None
