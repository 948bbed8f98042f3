"""A constant is past 65504, fp16's largest value.

One that is only a bound, or a choice that a Where never takes, is kept in fp32 with a note and is
no finding.
"""

from labkit.rules import fp16_overflow
from labkit.rules.rule import KEEP_FP32, Rule

rule = Rule(
    code="fp16-constant-overflow",
    stage="overflow",
    match=lambda found: f"The constant {found.reach()}" if found.is_constant else None,
    repair=KEEP_FP32,
    fix=f"{fp16_overflow.rule.fix} For a mask, -1e4 in the model's source does as well.",
    example="""g (float[1,4] x, float[1,4] mask) => (float[1,4] y) <float low = {-1e12}>
        { hidden = Mul(mask, low)  scores = Add(x, hidden)  y = Softmax(scores) }""",
    precision="fp16",
)
