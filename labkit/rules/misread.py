"""The parser gave a Resize another mode, or an input or an output another type, as for fp64."""

import onnx_ir as ir

from labkit.rules.rule import LayerCheck, Misreading, Rule

_SAME_LAYER = {"pytorch_half_pixel": "half_pixel", "tf_half_pixel_for_nn": "half_pixel"}


def resize_settings(node: ir.Node) -> dict[str, object]:
    if len(node.inputs) < 3:  # Before opset 11, a Resize has no such settings.
        return {}
    how = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    mode = node.attributes.get_string("mode", "nearest")
    return {"resize_mode": mode, "coordinate_transformation": _SAME_LAYER.get(how, how)}


rule = Rule(
    code="misread",
    stage="misreading",
    layer=LayerCheck("Resize", resize_settings),
    match=Misreading.message,
    fix="Write in the model what TensorRT understood, if that will do, or write the step in "
    "another way. Otherwise the engine differs from the file.",
    example="g (double[4] x) => (double[4] y) { y = Neg(x) }",
)
