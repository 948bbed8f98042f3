"""A Resize with `antialias`. Dropping the attribute is no repair: that is another filter.

The repair applies the filter along each axis in turn, as a weighted sum of gathered pixels. A
filter that is over 40 pixels wide, or whose width depends on a dynamic size, is a product with a
matrix instead, and there one inf or NaN spoils its whole channel. It declines integer images.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.resize import resize
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    asks = is_standard(node, "Resize") and node.attributes.get_int("antialias")
    return "This Resize asks for antialiasing, which TensorRT lacks." if asks else None


rule = Rule(
    code="resize-antialias",
    match=match,
    formula=resize,
    fix="Use the repaired model, or resize before the engine. An export with antialias=False has "
    "another filter, so its accuracy has to be measured again.",
    example="""g (float[1,1,8,8] x) => (float[1,1,4,4] y) <float[4] scales = {1, 1, 0.5, 0.5}>
        { y = Resize<antialias=1, mode="linear">(x, "", scales) }""",
)
