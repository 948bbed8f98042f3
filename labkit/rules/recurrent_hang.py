"""An RNN, a GRU or an LSTM of very few units on a batch of one. Its build takes minutes, or more.

The repair runs the sequence twice over, as a batch of two, and keeps the first.
"""

import onnx_ir as ir

from labkit.graph.analysis import declared_shape
from labkit.graph.expressions import Term
from labkit.graph.recurrent import is_recurrent, time_first
from labkit.rules.rule import Rule

FEWEST_UNITS = 8  # Up to 6 have been seen to hang, and 7 to 64 not.
_DOUBLED = "labkit.doubled"


def match(node: ir.Node) -> str | None:
    x = node.inputs[0] if is_recurrent(node) and _DOUBLED not in node.metadata_props else None
    units = node.attributes.get_int("hidden_size", FEWEST_UNITS) if x else FEWEST_UNITS
    if x is None or units >= FEWEST_UNITS or node.attributes.get_int("layout"):
        return None
    steps, batch, *_ = (*(declared_shape(x) or ()), -1, -1)
    message = (
        f"TensorRT may hang as it builds this {node.op_type} of {units} units at a batch of 1."
    )
    return message if batch in (1, -1) and steps != 1 else None


def _doubled(node: ir.Node, x: Term, *others: Term | None) -> list[Term]:
    results = time_first(
        node,
        [x, *others],
        lambda term, batch: term.apply("Concat", term, axis=batch),
        lambda term, batch: term.slice(0, x.sizes(1, 2), batch),
    )
    (again,) = filter(is_recurrent, x.writer.nodes)
    again.metadata_props[_DOUBLED] = "true"  # A dynamic batch would look as if it could still be 1.
    return results


rule = Rule(
    code="recurrent-hang",
    stage="miscomputed",
    match=match,
    formula=_doubled,
    opset=10,
    fix=f"Give it {FEWEST_UNITS} units or more, or build with labkit.build_engine, which doubles "
    "the batch.",
    example="""g (float[5,1,2] x, float[1,15,2] w, float[1,15,5] r) => (float[5,1,1,5] y)
        { y = GRU<hidden_size=5>(x, w, r) }""",
)
