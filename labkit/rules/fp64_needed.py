"""The result depends on fp64 arithmetic, which TensorRT does in fp32 without a word."""

from labkit.rules.rule import Difference, Rule


def match(found: Difference) -> str:
    return (
        f"TensorRT runs fp64 as fp32, and then the result is wrong{found.where}: {found.problem}."
    )


rule = Rule(
    code="fp64-needed",
    stage="fp64",
    match=match,
    fix="Write the step so that fp32 is enough, as by subtracting a large offset first, or do it "
    "outside the engine.",
    example="""g (float[64] x) => (float[64] y) <double offset = {1e7}>
        { wide = Cast<to=11>(x)  high = Add(wide, offset)  low = Sub(high, offset)
          y = Cast<to=1>(low) }""",
)
