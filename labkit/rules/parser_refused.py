"""The parser refuses a node for a reason that no other rule knows.

A node that fails only in 16 bits is repaired by keeping it in fp32.
"""

from labkit.rules.rule import OUTSIDE_TENSORRT, Failure, Rule


def match(found: Failure) -> str | None:
    return (
        found.sentence(f"TensorRT's parser refuses {found.place}")
        if found.stage == "parser"
        else None
    )


rule = Rule(
    code="parser-refused",
    stage="failure",
    match=match,
    fix=f"Write the step in another way, or try a newer TensorRT. {OUTSIDE_TENSORRT}",
    example="g (float[2,3,3] x) => (float[2] y) { y = Det(x) }",
)
