"""TensorRT aborted, was killed or hung. The node is found by bisecting.

A node that fails only in 16 bits is repaired by keeping it in fp32.
"""

from labkit.rules.rule import Failure, Rule


def match(found: Failure) -> str | None:
    return found.sentence(f"TensorRT crashed on {found.place}") if found.stage == "crash" else None


rule = Rule(
    code="tensorrt-crashed",
    stage="failure",
    match=match,
    fix="Write the step in another way, or try another TensorRT release. If the process was "
    "killed, it may have run out of memory.",
    example="g (float[4] x) => (float[4] y) { y = Softsign(x) }",
)
