"""fp16 or bf16 inside a graph whose inputs and outputs stay fp32, and what has to stay out of it.

ONNX Runtime's converter supplies the list of operators to leave alone, and the tests hold this
one to its results. It is not called itself: it clamps large constants silently, and it rounds
the inputs of fp32 nodes through fp16, which ruins coordinates.
"""

from collections.abc import Collection, Iterable

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST

from labkit.base.blocks import by_blocks
from labkit.base.plugin_interface import PLUGIN_NAME
from labkit.errors import PrecisionError
from labkit.graph.activation_ranges import finite_peak
from labkit.graph.analysis import (
    WIDE,
    constant,
    flatten,
    is_standard,
    marked,
    remove_dead_nodes,
    require_nodes,
    subgraphs,
)
from labkit.graph.grid_sample import is_plugin
from labkit.graph.precision.casts import (
    BF16,
    FP16,
    FP32,
    HALVES,
    add_weight,
    cast_before,
    cast_node,
    cast_output,
)
from labkit.graph.precision.fragile import fragile_nodes
from labkit.graph.precision.quantized_products import store_by_rows, store_codes, with_quantizers
from labkit.graph.recurrent import give_initial_states, set_apart_from_casts

# ONNX gave bf16 to convolutions and pooling only here. TensorRT takes it at any opset.
_BF16_OPSET = 22

# Nodes that only read or restate a value; converting them would add a rounding and gain nothing.
_NO_ARITHMETIC = {"Cast", "CastLike", "Constant", "Identity", "Shape", "Size"}
_STAY_FP32 = {*DEFAULT_OP_BLOCK_LIST, "GridSample"}
# Which inputs are positions or counts. fp16 cannot tell 2048 from 2049.
_POSITION_INPUTS = {
    "GridSample": (1,),
    PLUGIN_NAME: (1,),
    "Resize": (1, 2),
    "Range": (0, 1, 2),
    "RoiAlign": (1,),
}
_LEARNED = {"Conv", "ConvTranspose", "Gemm"}


def convert_to_fp16(
    model: ir.Model, keep_fp32: Collection[str] = (), *, guard: bool = True
) -> list[str]:
    """Convert `model` in place, and return the names of the nodes that still compute in fp32.

    Those are the nodes in `keep_fp32`, operators with no safe 16-bit form, coordinate arithmetic
    and, unless `guard=False`, sums of squares and epsilons.
    """
    flatten(model)
    require_nodes(model, keep_fp32, "keep_fp32")
    halve(model, "fp16", {*keep_fp32, *(fragile_nodes(model) if guard else ())})
    require_halved(model, "fp16")
    return fp32_nodes(model)


def halve(
    model: ir.Model, precision: str, keep: Collection[str], *, wide_codes: bool = True
) -> None:
    """In place. The opset stays, so a bf16 graph below opset 22 is for TensorRT alone."""
    flatten(model)
    give_initial_states(model)
    store_codes(model.graph.all_nodes())
    nodes = list(model.graph.all_nodes())
    named = {*keep, *marked(nodes, WIDE)}
    kept = _coordinate_nodes(nodes) | {node for node in nodes if node.name in named}
    if wide_codes:  # TensorRT-RTX 1.4 would hold the sums of their codes in 16 bits.
        kept |= {each for node in nodes for each in with_quantizers(node)}
    _Converter(model.opset_imports.get("", 1), kept, HALVES[precision]).convert(model.graph)
    set_apart_from_casts(model)
    store_by_rows(nodes)
    remove_dead_nodes(model)
    passes.NameFixPass()(model)


def require_halved(model: ir.Model, precision: str) -> None:
    """Refuse a conversion that left all as it was, unless that was labkit's own choice."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type not in _NO_ARITHMETIC]
    if any(float_type(node) == HALVES[precision] or with_quantizers(node) for node in nodes):
        return
    if not (marked(nodes, WIDE) or fragile_nodes(model)):
        left = fp32_nodes(model)
        reason = f"{left[:5]} must stay fp32" if left else "it has no floating-point work"
        raise PrecisionError(
            f"nothing in this graph can run in {precision}: {reason}. Build it in fp32."
        )


def fp32_nodes(model: ir.Model) -> list[str]:
    """The names of the nodes that compute in fp32."""
    working = (node for node in model.graph.all_nodes() if node.op_type not in _NO_ARITHMETIC)
    quantized = {each for node in model.graph.all_nodes() for each in with_quantizers(node)}
    return [n.name or "" for n in working if float_type(n) == FP32 and n not in quantized]


def always_fp32(model: ir.Model) -> set[str]:
    """The nodes of a flattened graph that a conversion leaves alone without being told."""
    nodes = list(model.graph.all_nodes())
    listed = (node for node in nodes if node.op_type in _STAY_FP32 | _NO_ARITHMETIC)
    found = {node.name or "" for node in (*listed, *_coordinate_nodes(nodes))}
    return found | set(marked(nodes, WIDE))


def position_inputs(node: ir.Node) -> list[ir.Value]:
    """The node's fp32 inputs that are positions or counts."""
    slots = _POSITION_INPUTS.get(node.op_type, ())
    if node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_integer():
        slots = (0,)
    return _fp32(node.inputs[i] for i in slots if i < len(node.inputs))


def float_type(node: ir.Node) -> ir.DataType | None:
    values = (v for v in (*node.inputs, *node.outputs) if v is not None)
    return next((v.dtype for v in values if v.dtype in (FP32, *HALVES.values())), None)


def _fp32(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == FP32]


def _coordinate_nodes(nodes: list[ir.Node]) -> set[ir.Node]:
    """The arithmetic that leads to a position or an index, back to the last learned layer."""
    pending = [value for node in nodes for value in position_inputs(node)]
    found: set[ir.Node] = set()
    while pending:
        producer = pending.pop().producer()
        if producer and producer not in found and producer.op_type not in _LEARNED:
            found.add(producer)
            if producer.op_type != "MatMul":  # Either an affine map of coordinates, or learned.
                pending += _fp32(producer.inputs)
    # What is made of coordinates alone, such as the fraction x - floor(x), needs their digits.
    for node in nodes:
        variable = [value for value in _fp32(node.inputs) if constant(value) is None]
        from_coordinates = variable and all(value.producer() in found for value in variable)
        if from_coordinates and node.op_type not in {*_LEARNED, "MatMul"}:
            found.add(node)
    return found


class _Converter:
    """Walks the nodes in order, giving each the types that it needs and casting only where due."""

    def __init__(self, opset: int, kept: set[ir.Node], dtype: ir.DataType) -> None:
        self.opset, self.kept, self.dtype = opset, kept, dtype
        self.converted: set[ir.Value] = set()
        self.copies: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}

    def convert(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for subgraph in subgraphs(node):
                self.convert(subgraph)
            slots, outputs = self._half_slots(node)
            for slot, value in enumerate(node.inputs):
                if value is not None and (slot in slots) != (value in self.converted):
                    node.replace_input_with(slot, self._other_type(value, graph, node))
            for value in outputs:
                value.type = ir.TensorType(self.dtype)
                self.converted.add(value)
        for value in dict.fromkeys(graph.outputs):
            if value in self.converted:
                cast_output(graph, value, cast_node(value, FP32))

    def _half_slots(self, node: ir.Node) -> tuple[set[int], list[ir.Value]]:
        """The inputs to feed in fp16, and the outputs that become fp16 as a result."""
        if is_standard(node, "Shape", "Size", "Cast", "Identity"):  # Either type, as it comes.
            if node.inputs[0] not in self.converted:
                return set(), []
            return {0}, list(node.outputs) if node.op_type == "Identity" else []
        if is_plugin(node) and node not in self.kept:  # It sums in fp32 whatever the volume is.
            return ({0}, list(node.outputs)) if _fp32(node.outputs) else (set(), [])
        known = is_standard(node) and onnx.defs.has(node.op_type, self.opset)
        stays = node in self.kept or node.op_type in _STAY_FP32 | _NO_ARITHMETIC or subgraphs(node)
        if stays or not known or self._tied_to_fp32_scales(node):
            return set(), []
        inputs = {i: v for i, v in enumerate(node.inputs) if v is not None}
        if any(not isinstance(v.type, ir.TensorType) for v in (*inputs.values(), *node.outputs)):
            return set(), []  # Sequences, and whatever follows an operator that ONNX does not know.
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        formal = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in inputs}
        positions = _POSITION_INPUTS.get(node.op_type, ())
        slots = {
            i
            for i, value in inputs.items()
            if (value.dtype == FP32 or value in self.converted)
            and self._takes_half(node, formal[i])
            and i not in positions
        }
        if slots and node.op_type == "DequantizeLinear":  # It gives the type of its scale.
            return slots, list(node.outputs)
        changed = {formal[i].type_str for i in slots}
        outputs = [
            value
            for i, value in enumerate(node.outputs)
            if schema.outputs[min(i, len(schema.outputs) - 1)].type_str in changed
        ]
        return slots, outputs

    def _tied_to_fp32_scales(self, node: ir.Node) -> bool:
        """A cast between a DequantizeLinear and its product would undo the 8-bit arithmetic."""
        if node.op_type == "DequantizeLinear":
            return bool(node.attributes.get_int("output_dtype"))
        producers = (value.producer() for value in _fp32(node.inputs))
        return node.op_type in {*_LEARNED, "MatMul"} and any(
            producer and producer.op_type == "DequantizeLinear" for producer in producers
        )

    def _takes_half(self, node: ir.Node, formal: onnx.defs.OpSchema.FormalParameter) -> bool:
        if "tensor(float16)" not in formal.types:
            return False
        if self.dtype == FP16:
            return True
        later = onnx.defs.get_schema(node.op_type, max(self.opset, _BF16_OPSET))
        return any(p.name == formal.name and "tensor(bfloat16)" in p.types for p in later.inputs)

    def _other_type(self, value: ir.Value, graph: ir.Graph, user: ir.Node) -> ir.Value:
        if (graph, value) not in self.copies:
            if (tensor := constant(value)) is not None:
                array = _within_range(value, tensor.numpy(), user, self.dtype)
                copy = add_weight(graph, value, array, self.dtype)
            else:
                copy = cast_before(user, value, FP32 if value in self.converted else self.dtype)
            self.copies[graph, value] = copy
        return self.copies[graph, value]


def _within_range(
    value: ir.Value, array: np.ndarray, user: ir.Node, dtype: ir.DataType
) -> np.ndarray:
    limits = ml_dtypes.finfo(dtype.numpy())
    largest, smallest = float(limits.max), float(limits.smallest_subnormal)
    if dtype == FP16 and (peak := finite_peak(array)) > largest:
        users = sorted({node.name or "" for node, _ in value.uses()})
        raise PrecisionError(
            f"the constant {value.name!r} of node {user.name!r} reaches {peak:.3g}, and fp16 ends "
            f"at {largest:.0f}. Pass keep_fp32={users}, or build in fp32."
        )

    def narrowed(block: np.ndarray) -> np.ndarray:
        if dtype == BF16:  # It has fp32's exponents, so stopping at its end is only a rounding.
            block = np.where(np.isfinite(block), np.clip(block, -largest, largest), block)
        # An epsilon that rounded to zero would no longer guard its division.
        tiny = (block != 0) & (np.abs(block) < smallest)
        return np.where(tiny, np.copysign(smallest, block), block)

    return by_blocks(narrowed, dtype.numpy(), array)
