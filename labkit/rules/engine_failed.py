"""The engine builds, and then does not load or run on the GPU."""

from labkit.rules.rule import Rule

rule = Rule(
    code="engine-failed",
    stage="failure",
    match=lambda failure: failure.message if failure.stage == "run" else None,
    fix="Try smaller shapes if memory ran out, or another TensorRT release.",
    example="g (float[4] x) => (float[4] y) { y = Softsign(x) }",
)
