"""An activation passes 65504 on these inputs.

In a graph that is already fp16, that counts only if it changes the result.
"""

from labkit.graph.precision.overflow import Overflow
from labkit.rules.rule import KEEP_FP32, Rule


def match(found: Overflow) -> str | None:
    other_way = " bf16 has the range for them." if found.converted else ""
    return None if found.is_constant else f"On these {found.inputs}, {found.reach()}{other_way}"


rule = Rule(
    code="fp16-overflow",
    stage="overflow",
    match=match,
    repair=KEEP_FP32,
    fix="Keep the nodes that it passes through in fp32 (kept_fp32 in check.json).",
    example="""g (float[64] x) => (float[64] y) <float gain = {1000}>
        { loud = Mul(x, gain)  square = Mul(loud, loud)  y = Sqrt(square) }""",
    precision="fp16",
)
