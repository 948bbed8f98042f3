"""Rounding to 16 bits alone puts the result out of tolerance.

The cause may be a cancellation, an underflow, an overflow inside a branch, or many small errors.
"""

from labkit.rules.rule import KEEP_FP32, Difference, Rule


def match(found: Difference) -> str:
    where = f" at this {found.node.op_type}" if found.node else ""
    return f"{found.precision} error first passes the tolerance{where}{found.where}. {found.growth}"


rule = Rule(
    code="precision-loss",
    stage="rounded graph",
    match=match,
    repair=KEEP_FP32,
    fix="Keep this node and those that feed it in fp32, or use a wider precision.",
    example="""g (float[64] x) => (float[64] y) <float offset = {3000}>
        { high = Add(x, offset)  y = Sub(high, offset) }""",
    precision="fp16",
)
