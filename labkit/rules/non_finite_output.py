"""The fp32 reference itself has NaN. The node is the one that makes it."""

from labkit.rules.rule import Difference, Rule


def match(found: Difference) -> str:
    origin = f" It arises at this {found.node.op_type}." if found.node else ""
    return f"Even in fp32 on the CPU, {found.problem} on {found.where}.{origin}"


rule = Rule(
    code="non-finite-output",
    stage="reference",
    match=match,
    fix="Look at this node's inputs, and at the model's: an engine cannot be checked against NaN.",
    example="g (float[4] x) => (float[4] y) { size = Abs(x)  below = Neg(size)  y = Log(below) }",
)
