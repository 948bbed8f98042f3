"""The engine builds, and then does not load or run on the GPU."""

from labkit.rules.rule import Failure, Rule


def match(found: Failure) -> str | None:
    where = f" at {found.at}" if found.at else ""
    return (
        found.sentence(f"The engine builds, and does not run{where}")
        if found.stage == "run"
        else None
    )


rule = Rule(
    code="engine-failed",
    stage="failure",
    match=match,
    fix="Try smaller shapes if memory ran out, or another TensorRT release.",
    example="g (float[4] x) => (float[4] y) { y = Softsign(x) }",
)
