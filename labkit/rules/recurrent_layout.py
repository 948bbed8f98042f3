"""An RNN, a GRU or an LSTM with `layout=1`. TensorRT ignores that, and takes the batch for time.

The repair transposes the inputs and the outputs around the same node.
"""

import onnx_ir as ir

from labkit.graph.expressions import Term
from labkit.graph.recurrent import is_recurrent, time_first
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    message = f"This {node.op_type} has the batch first, and TensorRT takes that axis for time."
    return message if is_recurrent(node) and node.attributes.get_int("layout") else None


def _transposed(node: ir.Node, *inputs: Term | None) -> list[Term]:
    def before(term: Term, batch: int) -> Term:
        return term.transpose(1, 0, 2) if batch else term

    def after(term: Term, batch: int) -> Term:
        return term.transpose(2, 0, 1, 3) if batch == 2 else term.transpose(1, 0, 2)

    return time_first(node, inputs, before, after)


rule = Rule(
    code="recurrent-layout",
    stage="miscomputed",
    match=match,
    formula=_transposed,
    opset=14,
    fix="Put time first, as torch's exporter does, or build with labkit.build_engine, which does.",
    example="""g (float[3,3,2] x, float[1,8,2] w, float[1,8,8] r) => (float[3,3,1,8] y)
        { y = RNN<hidden_size=8, layout=1>(x, w, r) }""",
)
