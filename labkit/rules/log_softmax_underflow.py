"""A LogSoftmax, which TensorRT computes as Softmax and then Log. A small probability becomes -inf.

That happens where a score is about 104 below the largest in fp32, or 17 in fp16, as in a trained
classifier or a CTC head. The repair takes each score's distance from the largest, less the
logarithm of the sum of their exponentials, in fp32.
"""

from functools import partial

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, INT64, Term, replace_nodes
from labkit.graph.marks import WIDE
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = "TensorRT gives -inf for this LogSoftmax wherever the probability rounds to 0."
    return message if is_standard(node, "LogSoftmax") else None


def _formula(opset: int, node: ir.Node, x: Term) -> Term:
    """In the graph's own opset, so that a model that builds today needs no conversion."""

    def reduced(op_type: str, term: Term, axis: int) -> Term:
        as_input = opset >= (13 if op_type == "ReduceSum" else 18)
        return term.along(op_type, axis) if as_input else term.apply(op_type, axes=[axis])

    def along(given: Term, axis: int) -> Term:
        scores = given.cast(FP32)
        below = scores - reduced("ReduceMax", scores, axis)
        # The largest score's own 1 stays out of the sum, where it would swallow the others.
        smaller = (below < 0).cast(FP32)
        ties = reduced("ReduceSum", smaller * -1 + 1, axis) - 1
        rest = reduced("ReduceSum", below.apply("Exp") * smaller, axis) + ties
        series = rest * (rest * (rest / 3 - 0.5) + 1)
        result = below - (rest < 0.01).where(series, (rest + 1).apply("Log"))
        for each in x.writer.nodes:  # A vocabulary has more classes than fp16 can count.
            each.metadata_props[WIDE] = "true"
        return result.cast(given.dtype)

    if opset >= 13:
        return along(x, node.attributes.get_int("axis", -1))
    rows = x.apply("Flatten", axis=node.attributes.get_int("axis", 1))
    return along(rows, 1).apply("Reshape", x.apply("Shape", dtype=INT64))


def _repair(model: ir.Model) -> None:
    nodes = list(filter(match, model.graph.all_nodes()))
    replace_nodes(model, nodes, partial(_formula, model.opset_imports[""]))


rule = Rule(
    code="log-softmax-underflow",
    stage="miscomputed",
    match=match,
    repair=_repair,
    opset=9,
    fix="Use the repaired model, or build with labkit.build_engine, which rewrites it.",
    example="""g (float[4,16] x) => (float[4,16] y) <float sure = {200}>
        { scores = Mul(x, sure)  y = LogSoftmax(scores) }""",
)
