"""Rounding the graph's positions or indices to 16 bits would put the result out of tolerance.

labkit never rounds them, but a builder flag or another converter may.
"""

from labkit.rules.rule import KEEP_FP32, Difference, Rule


def match(found: Difference) -> str | None:
    if found.node is None:
        return None
    return (
        f"This {found.node.op_type} reads positions. If the graph's positions are rounded to "
        f"{found.precision}, the result is wrong{found.where} ({found.problem})."
    )


rule = Rule(
    code="coordinates-rounded",
    stage="rounded positions",
    match=match,
    repair=KEEP_FP32,
    fix="Keep the coordinates and the arithmetic that makes them in fp32. labkit.build_engine "
    "does; a builder flag or another converter may not.",
    example="""g (float[1,1,512,512] x, float[1,8,8,2] grid) => (float[1,1,8,8] y)
        { y = GridSample(x, grid) }""",
    precision="fp16",
)
