"""Pooling that is dilated, has over three axes or a huge window, or an LpPool that has one axis or
a `p` over 2.

The repair takes the maximum or the sum along each axis in turn, at any sizes. It declines long
windows that overlap so much that their pixels, gathered, would be over 2^28 values.
"""

import math

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.pooling import POOLS, pool, windows
from labkit.rules.rule import Rule

_TOO_MANY_PIXELS = {1: 100_000, 2: 100_000, 3: 100_000_000}


def match(node: ir.Node) -> str | None:
    if not is_standard(node, *POOLS):
        return None
    axes, norm = windows(node), node.op_type == "LpPool"
    if any(window.dilation != 1 for window in axes):
        return "TensorRT has no dilated pooling."
    if norm and node.attributes.get_int("p", 2) not in (1, 2):
        return "TensorRT's LpPool takes only p=1 and p=2."
    if len(axes) not in _TOO_MANY_PIXELS or (norm and len(axes) == 1):
        return f"TensorRT has no {len(axes)}D {node.op_type}."
    if math.prod(window.kernel for window in axes) >= (limit := _TOO_MANY_PIXELS[len(axes)]):
        return f"TensorRT pools only windows of under {limit:,} pixels."
    return None


rule = Rule(
    code="pool-options",
    match=match,
    formula=pool,
    fix="Use the repaired model. It is slow for windows that overlap and are over 16 pixels long.",
    example="""g (float[1,2,6,6] x) => (float[1,2,4,4] y)
        { y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }""",
)
