"""An activation passes 65504 on these inputs.

In a graph that is already fp16, that counts only if it changes the result.
"""

from labkit.rules.rule import KEEP_FP32, Rule

rule = Rule(
    code="fp16-overflow",
    stage="overflow",
    match=lambda found: None if found.is_constant else f"On these {found.inputs}, {found.reach()}",
    repair=KEEP_FP32,
    fix="Keep the nodes that it passes through in fp32 (kept_fp32 in check.json), or use bf16.",
    example="""g (float[64] x) => (float[64] y) <float gain = {1000}>
        { loud = Mul(x, gain)  square = Mul(loud, loud)  y = Sqrt(square) }""",
    precision="fp16",
)
