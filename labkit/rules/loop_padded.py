"""A Loop that stacks a result from each trip, and that its body can end early. TensorRT gives as
many rows as the Loop could have had trips.
"""

import onnx_ir as ir

from labkit.graph.data_sizes import stacks_until_stopped
from labkit.rules.rule import OUTSIDE_TENSORRT, Rule


def match(node: ir.Node) -> str | None:
    message = "TensorRT pads this Loop's stacked results to the most trips that it could make."
    return message if stacks_until_stopped(node) else None


rule = Rule(
    code="loop-padded",
    stage="miscomputed",
    match=match,
    fix=f"Give the Loop a fixed number of trips, and return a count too. {OUTSIDE_TENSORRT}",
    example="""g (float[1] x) => (float[n,1] y) <bool go = {1}, int64 most = {99}, float end = {50}>
        { first = Sigmoid(x)
          last, y = Loop(most, go, first) <body = b (int64 i, bool c, float[1] v)
            => (bool d, float[1] w, float[1] o)
            { w = Add(v, v)  e = Less(w, end)  d = Squeeze(e)  o = Identity(w) }> }""",
)
