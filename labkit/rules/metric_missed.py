"""On the given samples, an output misses its [metric](accuracy.md).

The repair gives a wider type to the fewest of the most harmful layers. There is none if the file
itself misses it against `--reference`.
"""

from labkit.rules.rule import KEEP_FP32, Difference, Rule


def match(found: Difference) -> str:
    return f"{found.where}, {found.problem}. {found.growth}".strip()


rule = Rule(
    code="metric-missed",
    stage="metric",
    match=match,
    repair=KEEP_FP32,
    fix="Use a wider precision, or a looser --tolerance. If the file was converted or quantised "
    "before, check the original with --precision, which searches for layers to leave out.",
    example="""g (float[64,2] x) => (float[64,2] y) <float offset = {1000}>
        { y = Add(x, offset) }""",
    precision="fp16",
    metric="top1",
)
