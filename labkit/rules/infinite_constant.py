"""A product with an infinite constant, which is NaN at zero. Casting a mask to fp16 makes one."""

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import constant, is_standard
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    for value in filter(None, node.inputs if is_standard(node, "Mul") else ()):
        if (tensor := constant(value)) is None or not tensor.dtype.is_floating_point():
            continue
        if np.isinf(tensor.numpy()).any():
            return (
                f"The constant {value.name!r} is infinite, and zero times that is NaN. "
                "A large mask value becomes so when a model is cast to fp16."
            )
    return None


rule = Rule(
    code="infinite-constant",
    stage="graph",
    match=match,
    fix="Export again from the fp32 model, and check that file with --precision fp16. The "
    "constant's true value is lost from this one.",
    example="g (float[4] x) => (float[4] y) <float low = {-inf}> { y = Mul(x, low) }",
)
