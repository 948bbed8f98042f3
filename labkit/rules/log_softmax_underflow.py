"""A LogSoftmax, which TensorRT computes as Softmax and then Log. A small probability becomes -inf.

That happens where a score is about 104 below the largest in fp32, or 17 in fp16, as in a trained
classifier or a CTC head. The repair takes the logarithm of the largest probability only, and adds
each score's distance from the largest.
"""

from functools import partial

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import INT64, Term, replace_nodes
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = "TensorRT gives -inf for this LogSoftmax wherever the probability rounds to 0."
    return message if is_standard(node, "LogSoftmax") else None


def _formula(opset: int, node: ir.Node, x: Term) -> Term:
    """In the graph's own opset, so that a model that builds today needs no conversion."""

    def along(scores: Term, axis: int) -> Term:
        largest, likeliest = (
            each.along("ReduceMax", axis) if opset >= 18 else each.apply("ReduceMax", axes=[axis])
            for each in (scores, scores.apply("Softmax", axis=axis))
        )
        return scores - largest + likeliest.apply("Log")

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
    opset=7,
    fix="Use the repaired model, or build with labkit.build_engine, which rewrites it.",
    example="""g (float[4,16] x) => (float[4,16] y) <float sure = {200}>
        { scores = Mul(x, sure)  y = LogSoftmax(scores) }""",
)
