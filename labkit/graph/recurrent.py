"""An RNN, a GRU or an LSTM again, with its inputs and outputs changed around it."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Term

# Where the batch is, with time first: in X, sequence_lens and the two states, and in the outputs.
_INPUT_BATCH, _OUTPUT_BATCH = {0: 1, 4: 0, 5: 1, 6: 1}, (2, 1, 1)
Change = Callable[[Term, int], Term]
"""Takes a tensor, and the axis at which the node has its batch when time is first."""


def is_recurrent(node: ir.Node) -> bool:
    return is_standard(node, "RNN", "GRU", "LSTM")


def time_first(
    node: ir.Node, inputs: Sequence[Term | None], before: Change, after: Change
) -> list[Term]:
    given = [
        before(term, _INPUT_BATCH[slot]) if term and slot in _INPUT_BATCH else term
        for slot, term in enumerate(inputs)
    ]
    x = next(filter(None, given))
    settings = {name: each for name, each in node.attributes.items() if name != "layout"}
    results = x.writer.ops(node.op_type, given, [x.dtype] * len(node.outputs), **settings)
    return list(map(after, results, _OUTPUT_BATCH))
