"""What TensorRT needs around an RNN, a GRU or an LSTM in a 16-bit graph."""

import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, Term, Writer, folded, size_of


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


def set_apart_from_casts(model: ir.Model) -> None:
    """TensorRT-RTX 1.4 cannot build an fp32 one right after a cast. Adding zero parts the two."""
    for node in list(model.graph.all_nodes()):
        x = node.inputs[0] if is_standard(node, "RNN", "GRU", "LSTM") else None
        if x and x.dtype == FP32 and x.producer() and node.graph:
            writer = Writer(f"{node.name}/apart")
            node.replace_input_with(0, (writer.read(x) + 0).value)
            node.graph.insert_before(node, writer.nodes)
