"""TensorRT aborted, was killed or hung. The node is found by bisecting.

A node that fails only in 16 bits is repaired by keeping it in fp32.
"""

from labkit.rules.rule import Rule

rule = Rule(
    code="tensorrt-crashed",
    stage="failure",
    match=lambda failure: failure.message if failure.stage == "crash" else None,
    fix="Write the step in another way, or try another TensorRT release. If the process was "
    "killed, it may have run out of memory.",
    example="g (float[4] x) => (float[4] y) { y = Softsign(x) }",
)
