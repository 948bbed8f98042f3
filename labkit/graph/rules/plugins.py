"""The nodes that other tools write for TensorRT plugins, in standard operators.

No runtime on the CPU has them, so a check spells them out before it computes its reference.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import WIDE
from labkit.graph.expressions import FP32, INT32, INT64, Formula, Term, count_to, size_of, trailing
from labkit.graph.rules.fused import spell_out
from labkit.graph.rules.rule import Rule

_NO_SCORE = -1e4


def _best_boxes(
    boxes: Term, scores: Term, most: int, overlap: float, least: float, *, by_class: bool = True
) -> list[Term]:
    """For each image and each of `most` places: whether it is filled, box, score, class and anchor.

    `scores` are (images, anchors, classes), and `boxes` are corners, shared or for each class.
    """
    writer, (images, anchors, classes) = scores.writer, (size_of(scores, i) for i in range(3))
    each_class = images.apply("Concat", anchors, classes, [4], axis=0)
    boxes = writer.reshape(boxes, images, anchors, -1, 4).apply("Expand", each_class)
    apart = boxes
    if by_class:  # Each class is moved out of the others' way, so that one pass does for all.
        extent = boxes.apply("ReduceMax") - boxes.apply("ReduceMin") + 1
        apart += trailing(count_to(classes).cast(FP32), 1) * extent
    picks = writer.op(
        "NonMaxSuppression",
        writer.reshape(apart, images, -1, 4),
        writer.reshape(scores, images, 1, -1),
        writer.constant([most]),
        *(writer.constant([limit], FP32) for limit in (overlap, max(least, _NO_SCORE / 2))),
        dtype=INT64,
    )
    image = picks.take([0], 1)  # They come image by image, with the best first.
    own = image.equals(count_to(images)).cast(INT64)
    place = (own.apply("CumSum", 0) - 1).apply("GatherElements", image, axis=1)
    empty = writer.constant(-1).apply("Expand", images.apply("Concat", [most], axis=0))
    chosen = empty.apply("ScatterND", image.apply("Concat", place, axis=1), picks.take(2, 1))
    filled, chosen = chosen > -1, chosen.apply("Max", 0)
    flat = chosen + trailing(count_to(images), 1) * anchors * classes
    boxes = trailing(filled, 1).where(writer.reshape(boxes, -1, 4).take(flat), 0)
    scores = filled.where(writer.reshape(scores, -1).take(flat), 0)
    for node in writer.nodes:
        node.metadata_props[WIDE] = "true"
    anchor = chosen / classes
    return [filled, boxes, scores, (chosen - anchor * classes).cast(INT32), anchor.cast(INT32)]


def _without_class(scores: Term, background: int) -> Term:
    scores = scores.writer.reshape(scores, size_of(scores, 0), size_of(scores, 1), -1)
    return count_to(size_of(scores, 2)).equals(background).where(_NO_SCORE, scores)


def _efficient_nms(node: ir.Node, boxes: Term, scores: Term, anchors: Term | None = None) -> Any:
    get, dtype = node.attributes.get_int, boxes.dtype
    boxes, scores = boxes.cast(FP32), scores.cast(FP32)
    if get("box_coding"):
        centre, size = boxes.slice(0, 2, -1), boxes.slice(2, 4, -1)
        if anchors:
            anchors = anchors.cast(FP32)
            anchors = anchors.along("Unsqueeze", 2) if len(boxes.shape) > 3 else anchors
            unit = anchors.slice(2, 4, -1)
            centre, size = centre * unit + anchors.slice(0, 2, -1), size.apply("Exp") * unit
        boxes = (centre - size / 2).apply("Concat", centre + size / 2, axis=-1)
    elif anchors:
        raise RewriteError("decodes corners against anchors, which the rewrite does not cover")
    scores = scores.apply("Sigmoid") if get("score_activation") else scores
    # The plugin counts a value that equals its threshold, and ONNX does not.
    limits = [node.attributes.get_float(f"{name}_threshold", 0.5) for name in ("iou", "score")]
    overlap, least = np.nextafter(np.array(limits, "f"), np.array([0, -1], "f"))
    filled, boxes, scores, labels, _ = _best_boxes(
        boxes,
        _without_class(scores, get("background_class", -1)),
        get("max_output_boxes", 100),
        overlap,
        least,
        by_class=not get("class_agnostic"),
    )
    return filled.cast(INT32).along("ReduceSum", 1), boxes.cast(dtype), scores.cast(dtype), labels


def _batched_nms(node: ir.Node, boxes: Term, scores: Term) -> Any:
    get, dtype = node.attributes.get_int, boxes.dtype
    scores = _without_class(scores.cast(FP32), get("background_label_id", -1))
    entering = size_of(scores, 1).apply("Min", get("topk", 1000))  # The best of each class.
    best = scores.writer.ops("TopK", [scores, entering], [FP32, INT64], axis=1)[0]
    scores = (scores < best.along("ReduceMin", 1)).where(_NO_SCORE, scores)
    overlap, least = (node.attributes.get_float(f"{x}_threshold", 0.5) for x in ("iou", "score"))
    filled, boxes, scores, labels, anchors = _best_boxes(
        boxes.cast(FP32), scores, get("keep_topk", 100), overlap, least
    )
    boxes = boxes.clamp(0, 1) if get("clip_boxes") else boxes
    rows = boxes.apply("Concat", trailing(scores, 1), axis=2).cast(dtype)
    return rows, filled.where(labels, -1), filled.where(anchors, -1)


def _grid_sampler(node: ir.Node, x: Term, grid: Term) -> Term:
    get = node.attributes.get_int
    # Linear is the default, and some parsers misread the word.
    mode: Any = ({}, {"mode": "nearest"}, {"mode": "cubic"})[get("interpolation_mode", 0)]
    mode["padding_mode"] = ("zeros", "border", "reflection")[get("padding_mode", 0)]
    return x.apply("GridSample", grid, align_corners=get("align_corners", 0), **mode)


def _deformable(
    node: ir.Node,
    x: Term,
    offsets: Term,
    mask: Term | None,
    weights: Term,
    bias: Term | None = None,
) -> Term:
    get, pads = node.attributes.get_ints, node.attributes.get_ints("padding", [0, 0])
    options: Any = {
        "strides": get("stride", [1, 1]),
        "dilations": get("dilation", [1, 1]),
        "pads": [pads[0], pads[-1]] * 2,
        "group": node.attributes.get_int("groups", 1),
        "offset_group": node.attributes.get_int("deform_groups", 1),
    }
    return x.writer.op("DeformConv", x, weights, offsets, bias, mask, **options)


def _roi_align(node: ir.Node, x: Term, rois: Term) -> Term:
    if node.attributes.get_string("mode", "avg") != "avg":
        raise RewriteError("pools by a maximum, which ONNX takes in another way")
    names = ("output_height", "output_width", "sampling_ratio", "spatial_scale")
    options: Any = {name: node.attributes[name] for name in names if name in node.attributes}
    how = "half_pixel" if node.attributes.get_int("aligned", 1) else "output_half_pixel"
    boxes, images = rois.slice(1, 5, 1), rois.take(0, 1).cast(INT64)
    return x.apply("RoiAlign", boxes, images, coordinate_transformation_mode=how, **options)


def _bicubic(node: ir.Node, x: Term) -> Term:
    scales = x.writer.constant([1, 1, *node.attributes.get_floats("scale_factor", [])], FP32)
    how = "align_corners" if node.attributes.get_int("align_corners") else "half_pixel"
    return x.writer.op("Resize", x, None, scales, mode="cubic", coordinate_transformation_mode=how)


_FORMULAS: dict[str, Formula] = {
    "EfficientNMS_TRT": _efficient_nms,
    "TRTBatchedNMS": _batched_nms,
    "grid_sampler": _grid_sampler,
    "MMCVModulatedDeformConv2d": _deformable,
    "MMCVDeformConv2d": lambda node, x, moves, weights: _deformable(node, x, moves, None, weights),
    "MMCVRoiAlign": _roi_align,
    "TRTBicubicInterpolate": _bicubic,
    "TRTInstanceNormalization": lambda node, x, *weights: x.apply(
        "InstanceNormalization", *weights, epsilon=node.attributes.get_float("epsilon", 1e-5)
    ),
    "GatherTopk": lambda _, x, places: x.apply(
        "GatherND", trailing(places.cast(INT64), 1), batch_dims=len(places.shape) - 1
    ),
}

PLUGIN_OPERATOR: Rule = Rule(
    code="plugin-operator",
    meaning=f"""A node for a plugin of NVIDIA's or of mmdeploy's: {", ".join(_FORMULAS)}. The repair
    writes it in standard operators, at opset 20 or later. A check does that on any TensorRT, since
    nothing else could compute a reference. Unlike EfficientNMS_TRT, the repair does not stop at the
    best few thousand candidates.""",
    when=lambda node: node.op_type in _FORMULAS,
    message="{node.op_type} is no ONNX operator, and builds only where its plugin is loaded.",
    repair=lambda model: spell_out(model, PLUGIN_OPERATOR.match, _FORMULAS, 20),
    opset=1,
    fix="Export the model for ONNX Runtime, which takes standard operators only.",
)
