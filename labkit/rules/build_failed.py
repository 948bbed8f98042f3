"""The graph parses, and then does not build.

A node that fails only in 16 bits is repaired by keeping it in fp32.
"""

from labkit.rules.rule import OUTSIDE_TENSORRT, Failure, Rule


def match(found: Failure) -> str | None:
    return (
        found.sentence(f"TensorRT cannot build {found.place}") if found.stage == "builder" else None
    )


rule = Rule(
    code="build-failed",
    stage="failure",
    match=match,
    fix=f"Write the step in another way, or try other shapes or types. {OUTSIDE_TENSORRT}",
    example="""g (float[1,2,8,8] x, float[2,2,3,3] w) => (float[1,2,10,10] y)
        { y = ConvTranspose(x, w) }""",
    precision="bf16",
)
