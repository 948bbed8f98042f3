"""Settings of a node that TensorRT passes over, or reads in its own way."""

from functools import cache
from string import ascii_lowercase

import onnx
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term, constant_input
from labkit.graph.rules.rule import LayerCheck, Misreading, Rule
from labkit.graph.simplify import inline_bodies

_SAME_LAYER = {"pytorch_half_pixel": "half_pixel", "tf_half_pixel_for_nn": "half_pixel"}


def _resize_settings(node: ir.Node) -> dict[str, object]:
    if len(node.inputs) < 3:  # Before opset 11, a Resize has no such settings.
        return {}
    how = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    mode = node.attributes.get_string("mode", "nearest")
    return {"resize_mode": mode, "coordinate_transformation": _SAME_LAYER.get(how, how)}


MISREAD = Rule(
    code="misread",
    meaning="""The parser gave a Resize another mode, or an input or an output another type, as for
    fp64.""",
    stage="misreading",
    layer=LayerCheck("Resize", _resize_settings),
    message=Misreading.message,
    fix="Write in the model what TensorRT understood, if that will do, or write the step in "
    "another way. Otherwise the engine differs from the file.",
)


TRILU_DEFAULT = Rule(
    code="trilu-default",
    meaning="""A Trilu without `upper`, which ONNX takes for the upper triangle and TensorRT for the
    lower. The repair writes the attribute out.""",
    stage="miscomputed",
    on=("Trilu",),
    when=lambda node: "upper" not in node.attributes,
    message="This Trilu leaves out `upper`, and TensorRT then gives the lower triangle.",
    formula=lambda node, x, *k: x.apply("Trilu", *filter(None, k), upper=1),
    opset=14,
    fix="Set upper=1 on the node, or build with labkit.build_engine, which does.",
    example="g (float[2,4,4] x) => (float[2,4,4] y) { y = Trilu(x) }",
)


def _in_small_letters(node: ir.Node, *operands: Term) -> Term:
    """An implied result lists its axes in the order of the letters, which the new ones keep."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    letters = sorted(set(filter(str.isalpha, equation)))
    if len(letters) > len(ascii_lowercase):
        raise RewriteError("has more axes than there are small letters")
    renamed = str.maketrans(dict(zip(letters, ascii_lowercase, strict=False)))
    return operands[0].apply("Einsum", *operands[1:], equation=equation.translate(renamed))


EINSUM_CAPITALS = Rule(
    code="einsum-capitals",
    meaning="An Einsum with capital letters in its equation. The repair renames its axes.",
    on=("Einsum",),
    when=lambda node: any(map(str.isupper, node.attributes.get_string("equation", ""))),
    message="This Einsum names axes with capitals, and TensorRT reads only small letters.",
    formula=_in_small_letters,
    opset=12,
    fix="Write the equation in small letters.",
)


def _bounds(node: ir.Node) -> list[float | None]:
    """They were attributes before opset 11."""
    if len(node.inputs) < 3:
        return [node.attributes.get_float(name) for name in ("min", "max")]
    arrays = (constant_input(node, slot) for slot in (1, 2))
    return [array.item() if array is not None and array.size == 1 else None for array in arrays]


def _clip(node: ir.Node, x: Term, *_: Term) -> Term:
    low, high = _bounds(node)
    assert low is not None and high is not None
    return x.clamp(low, high)


@Rule(
    code="clip-crossed",
    meaning="""A Clip whose constant min is over its max. ONNX gives max everywhere, and TensorRT
    gives min. Bounds that are inputs are computed rightly. The repair is a Max and then a Min.""",
    stage="miscomputed",
    on=("Clip",),
    formula=_clip,
    opset=8,
    fix="The bounds are probably swapped in the model. labkit.build_engine gives what ONNX does.",
    example="g (float[8] x) => (float[8] y) <float a = {2}, float b = {1}> { y = Clip(x, a, b) }",
)
def clip_crossed(node: ir.Node) -> str | None:
    low, high = _bounds(node)
    if low is None or high is None or low <= high:
        return None
    return f"This Clip's min, {low:g}, is over its max, {high:g}, and TensorRT then gives the min."


def _crop_then_wrap(
    node: ir.Node, x: Term, pads: Term, _: Term | None = None, axes: Term | None = None
) -> Term:
    writer, amounts = x.writer, pads.known("pads")
    cropped = writer.op("Pad", x, writer.constant(amounts.clip(max=0)), None, axes)
    return writer.op("Pad", cropped, writer.constant(amounts.clip(min=0)), None, axes, mode="wrap")


@Rule(
    code="pad-wrap-cropped",
    meaning="""A Pad that wraps at one end of an axis and crops the other. TensorRT wraps round to
    what is cut. The repair crops first, and then wraps. Pads that are computed when the model runs
    are not examined.""",
    stage="miscomputed",
    on=("Pad",),
    formula=_crop_then_wrap,
    fix="Crop in a step of its own, or build with labkit.build_engine, which does.",
    example='g (float[4] x) => (float[5] y) <int64[2] p = {-1, 2}> { y = Pad<mode="wrap">(x, p) }',
)
def pad_wrap_cropped(node: ir.Node) -> str | None:
    if node.attributes.get_string("mode") != "wrap" or (pads := constant_input(node, 1)) is None:
        return None
    before, after = pads.reshape(2, -1)
    message = "This Pad crops an axis that it wraps, and TensorRT pads with the cropped values."
    return message if (before * after < 0).any() else None


def _filled_like(node: ir.Node) -> tuple[int, float] | None:
    """Which input is a Conv's result, and the number that the other holds in the same shape."""
    for slot, (x, other) in enumerate((node.inputs, node.inputs[::-1])):
        conv, fill = (value.producer() if value else None for value in (x, other))
        if x and conv and fill and (conv.op_type, fill.op_type) == ("Conv", "ConstantOfShape"):
            shapes = [n for n in fill.predecessors() if n.op_type == "Shape" and not n.attributes]
            if shapes and shapes[0].inputs[0] is x:
                number = fill.attributes.get_tensor("value")
                return slot, 0 if number is None else number.numpy().item()
    return None


def _add_a_number(node: ir.Node, *pair: Term) -> Term:
    slot, number = _filled_like(node) or (0, 0)
    return pair[slot] + number if number else pair[slot]


CONV_PLUS_FILL = Rule(
    code="conv-plus-fill",
    meaning="""A convolution's result plus `zeros_like` of itself, as in the WaveNet of VITS. In one
    dimension and at a dynamic length, the builder fails on it. The repair adds a plain number.""",
    on=("Add",),
    when=_filled_like,
    message="TensorRT cannot fuse this Add of a filled tensor with the Conv before it.",
    formula=_add_a_number,
    opset=1,
    fix="Leave out the sum with zeros_like, or add a number in its place.",
)


_PARSED_OPSET = 24
# Elsewhere, a new attribute's default is what the operator did before it.
_DEFAULTS_CHANGE_IN = {"HammingWindow": 29}


@cache
def _added(op_type: str) -> dict[str, object]:
    """The attributes with their defaults. The parser refuses an operator that is new itself."""
    if not onnx.defs.has(op_type, _PARSED_OPSET):
        return {}
    parsed = onnx.defs.get_schema(op_type, _PARSED_OPSET).attributes
    return {
        name: ir.serde.deserialize_attribute(formal.default_value).value
        for name, formal in sorted(onnx.defs.get_schema(op_type).attributes.items())
        if name not in parsed
    }


def _spell_out_newer(model: ir.Model) -> None:
    inline_bodies(model, newer_attribute.nodes_in(model))


@Rule(
    code="newer-attribute",
    meaning="""An attribute that ONNX added after opset 24, which TensorRT's parser passes over
    without a word. Among them are SpaceToDepth's `mode`, Attention's sliding window,
    MeanVarianceNormalization's `epsilon` and HammingWindow's `alpha` and `beta`. The repair is
    ONNX's own function body, in simpler operators.""",
    stage="miscomputed",
    repair=_spell_out_newer,
    fix="Export at opset 24 or earlier, or build with labkit.build_engine, which spells it out.",
    example="""<ir_version: 10, opset_import: ["" : 28]>
        g (float[1,3,4,6] x) => (float[1,12,2,3] y)
        { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }""",
)
def newer_attribute(node: ir.Node) -> str | None:
    added = _added(node.op_type) if is_standard(node) else {}
    given = {name: node.attributes[name].value for name in added if name in node.attributes}
    ignored = [name for name, value in given.items() if value != added[name]]
    if changed := _DEFAULTS_CHANGE_IN.get(node.op_type):
        opset = node.graph.opset_imports.get("", 0) if node.graph else 0
        ignored = list(added if opset >= changed else given)
    return f"TensorRT ignores this {node.op_type}'s {' and '.join(ignored)}." if ignored else None


ATTENTION_IGNORED: Rule = Rule(
    code="attention-ignored",
    meaning="""An Attention with `nonpad_kv_seqlen`. TensorRT attends to every key. The repair is
    ONNX's own function body, in simpler operators.""",
    stage="miscomputed",
    on=("Attention",),
    when=lambda node: any(node.inputs[6:7]),
    message="TensorRT ignores this Attention's nonpad_kv_seqlen.",
    repair=lambda model: inline_bodies(model, ATTENTION_IGNORED.nodes_in(model)),
    fix="Give the same as attn_mask, or build with labkit.build_engine, which spells the node out.",
    example="""<ir_version: 10, opset_import: ["" : 24]>
        g (float[2,2,1,8] q, float[2,2,6,8] k, float[2,2,6,8] v) => (float[2,2,1,8] y)
        <int64[2] lengths = {6, 4}> { y = Attention(q, k, v, "", "", "", lengths) }""",
)
