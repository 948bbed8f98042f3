"""A batch norm that was exported in training mode, and so uses each batch's own statistics.

The repair computes those statistics, as the file says. That is seldom what was meant.
"""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, Term
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    if not is_standard(node, "BatchNormalization"):
        return None
    training = node.attributes.get_int("training_mode") or len(node.outputs) > 1
    return (
        "This BatchNormalization is in training mode, which TensorRT lacks." if training else None
    )


def _formula(node: ir.Node, x: Term, scale: Term, bias: Term, *running: Term) -> list[Term]:
    others, number = [0, *range(2, len(x.shape))], node.attributes.get_float
    wide, momentum = x.cast(FP32), number("momentum", 0.9)
    mean = wide.along("ReduceMean", *others)
    variance = ((centred := wide - mean) * centred).along("ReduceMean", *others)
    scale, bias = (each.cast(FP32).along("Unsqueeze", *others) for each in (scale, bias))
    y = centred / (variance + number("epsilon", 1e-5)).apply("Sqrt") * scale + bias
    updated = (
        old * momentum + new.along("Squeeze", *others).cast(old.dtype) * (1 - momentum)
        for old, new in zip(running, (mean, variance), strict=True)
    )
    return [y.cast(x.dtype), *updated]


rule = Rule(
    code="batchnorm-training",
    match=match,
    formula=_formula,
    fix="Call model.eval() before the export. Clearing the flag in the file is no repair, as the "
    "running statistics give other results.",
    example="""g (float[4,2,8] x) => (float[4,2,8] y) <float[2] one = {1, 1}>
        { y, mean, var = BatchNormalization<training_mode=1>(x, one, one, one, one) }""",
)
