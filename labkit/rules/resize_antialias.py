"""A Resize with `antialias`. Dropping the attribute is no repair: that is another filter."""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    asks = is_standard(node, "Resize") and node.attributes.get_int("antialias")
    return "This Resize asks for antialiasing, which TensorRT lacks." if asks else None


rule = Rule(
    code="resize-antialias",
    match=match,
    fix="Resize before the engine, or export with antialias=False and measure the accuracy again: "
    "that is another filter, with other results.",
    example="""g (float[1,1,8,8] x) => (float[1,1,4,4] y) <float[4] scales = {1, 1, 0.5, 0.5}>
        { y = Resize<antialias=1, mode="linear">(x, "", scales) }""",
)
