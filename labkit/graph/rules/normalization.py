"""Batch norm and LogSoftmax."""

import onnx_ir as ir

from labkit.graph.analysis import WIDE
from labkit.graph.expressions import FP32, INT64, Term
from labkit.graph.rules.rule import Rule


def _batch_norm(node: ir.Node, x: Term, scale: Term, bias: Term, *running: Term) -> list[Term]:
    others, number = [0, *range(2, len(x.shape))], node.attributes.get_float
    wide, momentum = x.cast(FP32), number("momentum", 0.9)
    mean = wide.along("ReduceMean", *others)
    centred = wide - mean
    variance = (centred * centred).along("ReduceMean", *others)
    scale, bias = (each.cast(FP32).along("Unsqueeze", *others) for each in (scale, bias))
    y = centred / (variance + number("epsilon", 1e-5)).apply("Sqrt") * scale + bias
    updated = (
        old * momentum + new.along("Squeeze", *others).cast(old.dtype) * (1 - momentum)
        for old, new in zip(running, (mean, variance), strict=True)
    )
    return [y.cast(x.dtype), *updated]


BATCHNORM_TRAINING = Rule(
    code="batchnorm-training",
    meaning="""A batch norm that was exported in training mode, and so uses each batch's own
    statistics. The repair computes those statistics, as the file says. That is seldom what was
    meant.""",
    on=("BatchNormalization",),
    when=lambda node: node.attributes.get_int("training_mode") or len(node.outputs) > 1,
    message="This BatchNormalization is in training mode, which TensorRT lacks.",
    formula=_batch_norm,
    fix="Call model.eval() before the export. Clearing the flag in the file is no repair, as the "
    "running statistics give other results.",
)


def _log_softmax(node: ir.Node, x: Term) -> Term:
    """In the graph's own opset, so that a model that builds today needs no conversion."""
    scores, axis = x, node.attributes.get_int("axis", -1)
    if x.writer.opset < 13:  # All axes from its own on count as one.
        scores, axis = x.apply("Flatten", axis=node.attributes.get_int("axis", 1)), 1
    scores = scores.cast(FP32)
    below = scores - scores.along("ReduceMax", axis)
    # The largest score's own 1 stays out of the sum, where it would swallow the others.
    smaller = (below < 0).cast(FP32)
    ties = (smaller * -1 + 1).along("ReduceSum", axis) - 1
    rest = (below.apply("Exp") * smaller).along("ReduceSum", axis) + ties
    series = rest * (rest * (rest / 3 - 0.5) + 1)
    result = below - (rest < 0.01).where(series, (rest + 1).apply("Log"))
    for each in x.writer.nodes:  # A vocabulary has more classes than fp16 can count.
        each.metadata_props[WIDE] = "true"
    y = result.cast(x.dtype)
    return y if x.writer.opset >= 13 else y.apply("Reshape", x.apply("Shape", dtype=INT64))


LOG_SOFTMAX_UNDERFLOW = Rule(
    code="log-softmax-underflow",
    meaning="""A LogSoftmax, which TensorRT computes as Softmax and then Log. A small probability
    becomes -inf. That happens where a score is about 104 below the largest in fp32, or 17 in fp16,
    as in a trained classifier or a CTC head. The repair takes each score's distance from the
    largest, less the logarithm of the sum of their exponentials, in fp32.""",
    stage="miscomputed",
    on=("LogSoftmax",),
    message="TensorRT gives -inf for this LogSoftmax wherever the probability rounds to 0.",
    formula=_log_softmax,
    opset=9,
    fix="Build with labkit.build_engine, which rewrites it.",
    example="""g (float[4,16] x) => (float[4,16] y) <float sure = {200}>
        { scores = Mul(x, sure)  y = LogSoftmax(scores) }""",
)
