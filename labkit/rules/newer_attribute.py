"""An attribute that ONNX added after opset 24, which TensorRT's parser passes over without a word.

Among them are SpaceToDepth's `mode`, Attention's sliding window, MeanVarianceNormalization's
`epsilon` and HammingWindow's `alpha` and `beta`. The repair is ONNX's own function body, in simpler
operators.
"""

from functools import cache

import onnx
import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.simplify import inline_bodies
from labkit.rules.rule import Rule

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


def match(node: ir.Node) -> str | None:
    added = _added(node.op_type) if is_standard(node) else {}
    given = {name: node.attributes[name].value for name in added if name in node.attributes}
    ignored = [name for name, value in given.items() if value != added[name]]
    if changed := _DEFAULTS_CHANGE_IN.get(node.op_type):
        opset = node.graph.opset_imports.get("", 0) if node.graph else 0
        ignored = list(added if opset >= changed else given)
    return f"TensorRT ignores this {node.op_type}'s {' and '.join(ignored)}." if ignored else None


rule = Rule(
    code="newer-attribute",
    stage="miscomputed",
    match=match,
    repair=lambda model: inline_bodies(model, list(filter(match, model.graph.all_nodes()))),
    fix="Export at opset 24 or earlier, or build with labkit.build_engine, which spells it out.",
    example="""<ir_version: 10, opset_import: ["" : 28]>
        g (float[1,3,4,6] x) => (float[1,12,2,3] y)
        { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }""",
)
