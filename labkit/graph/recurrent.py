"""An RNN, a GRU or an LSTM again, with its inputs and outputs changed around it."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, Term, Writer
from labkit.graph.sizes import folded, size_of

# Where the batch is, with time first: in X, sequence_lens and the two states, and in the outputs.
_INPUT_BATCH, _OUTPUT_BATCH = {0: 1, 4: 0, 5: 1, 6: 1}, (2, 1, 1)
Change = Callable[[Term, int], Term]
"""Takes a tensor, and the axis at which the node has its batch when time is first."""


def is_recurrent(node: ir.Node) -> bool:
    return is_standard(node, "RNN", "GRU", "LSTM")


def give_initial_states(model: ir.Model) -> None:
    """TensorRT's own zeros for an RNN or a GRU are fp32, so a 16-bit one needs them spelled out."""
    for node in list(model.graph.all_nodes()):
        if is_standard(node, "RNN", "GRU") and node.graph and not any(node.inputs[5:6]):
            writer, layout = Writer(f"{node.name}/state"), node.attributes.get_int("layout", 0)
            x, _, r = (Term(writer, value, FP32) for value in node.inputs[:3] if value)
            leading = [size_of(r, 0), size_of(x, 1 - layout)][:: -1 if layout else 1]
            shape = folded(writer.op("Concat", *leading, size_of(r, 2), axis=0))
            zeros = writer.constant(0, x.value.dtype or FP32).apply("Expand", shape)
            node.graph.insert_before(node, writer.nodes)
            node.resize_inputs(6)
            node.replace_input_with(5, zeros.value)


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
