"""An Attention with `nonpad_kv_seqlen`. TensorRT attends to every key.

The repair is ONNX's own function body, in simpler operators.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.simplify import inline_bodies
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = "TensorRT ignores this Attention's nonpad_kv_seqlen."
    return message if is_standard(node, "Attention") and any(node.inputs[6:7]) else None


rule = Rule(
    code="attention-ignored",
    stage="miscomputed",
    match=match,
    repair=lambda model: inline_bodies(model, list(filter(match, model.graph.all_nodes()))),
    fix="Give the same as attn_mask, or build with labkit.build_engine, which spells the node out.",
    example="""<ir_version: 10, opset_import: ["" : 24]>
        g (float[2,2,1,8] q, float[2,2,6,8] k, float[2,2,6,8] v) => (float[2,2,1,8] y)
        <int64[2] lengths = {6, 4}> { y = Attention(q, k, v, "", "", "", lengths) }""",
)
