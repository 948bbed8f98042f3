"""The sizes of a graph's values: at given inputs, and those that only the data decides."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.shapes import Shape
from labkit.errors import RewriteError, summary
from labkit.graph.activation_ranges import trace_activations
from labkit.graph.analysis import (
    DATA_SIZED,
    depends_on_data,
    fed_inputs,
    flatten,
    holds_few,
    is_standard,
    reads,
    static_shape,
    subgraphs,
)
from labkit.graph.model_file import as_file
from labkit.graph.precision.casts import add_constant, in_fp32
from labkit.graph.simplify import fold

Shapes = dict[str, tuple[int, ...]]
SELECTING = {"NonZero": (0,), "Unique": (0,), "Compress": (1,), "NonMaxSuppression": (0, 1)}
# The inputs whose values decide the size of the result.
_DECIDING = SELECTING | {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    **{"ConstantOfShape": (0,), "Range": (0, 1, 2), "Resize": (2, 3), "Slice": (1, 2)},
}
_ON_SIZES = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max"),
    *("Cast", "Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
)


def pin(model: ir.Model, inputs: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Give inputs these shapes, have their readers take these `values`, and infer the rest anew."""
    for value in model.graph.inputs:
        if (name := value.name or "") in inputs:
            value.shape = ir.Shape(inputs[name])
        if name in values and value.dtype and value.uses():
            array = np.array(values[name], value.dtype.numpy())
            array = array.reshape(-1 if value.shape else ())
            fixed = add_constant(model.graph, f"{value.name}_fixed", array)
            for node, slot in value.uses():
                node.replace_input_with(slot, fixed)
    for node in filter(is_standard, model.graph.all_nodes()):
        for value in node.outputs:
            if static_shape(value) is None:
                rank = value.shape and value in model.graph.outputs and len(value.shape)
                value.shape = ir.Shape([None] * rank) if rank else None  # An output needs one.
    flatten(model)


def pinned(
    model: ir.Model, inputs: Mapping[str, Shape], values: Mapping[str, Shape] = {}
) -> ir.Model:
    pin(copy := model.clone(), inputs, values)
    return copy


def folded(model: ir.Model, inputs: Mapping[str, Shape], values: Mapping[str, Shape]) -> ir.Model:
    """`pinned`, with these `values` in the inputs that hold sizes, and sums on sizes worked out.

    ONNX's own inference loses track at the first size that is divided or compared.
    """
    copy = pinned(model, inputs, values)
    if any(static_shape(value) is None for node in copy.graph for value in node.outputs):
        with suppress(RewriteError):  # A fault of the graph is another step's to tell.
            fold(copy, input_size_limit=64, output_size_limit=64)
    return copy


def shapes_given(model: ir.Model, inputs: Mapping[str, tuple[int, ...]]) -> Shapes:
    """By ONNX's inference; what that leaves open, by a run on zeros. Some may stay unknown."""
    fixed = pinned(model, inputs)
    values = ir.convenience.create_value_mapping(fixed.graph, include_subgraphs=False)
    shapes = {name: shape for name, v in values.items() if (shape := static_shape(v)) is not None}
    if all(name in shapes for name, v in values.items() if isinstance(v.type, ir.TensorType)):
        return shapes
    exact = in_fp32(fixed)  # ONNX Runtime has few bf16 kernels, and sizes are the same in any type.
    zeros = {
        value.name or "": np.zeros(shape, value.dtype.numpy())
        for value in fed_inputs(exact.graph)
        if (shape := static_shape(value)) is not None and value.dtype
    }
    with as_file(exact) as path:
        try:
            seen = trace_activations(path, zeros).seen
        except Exception as error:
            # Such as a custom operator. It only matters if a cut lands there.
            logging.getLogger("labkit").info("could not measure shapes: %s", summary(error))
            return shapes
    return {name: found.shape for name, found in seen.items()} | shapes


def narrow_shapes(model: ir.Model, cases: Sequence[Shapes]) -> None:
    """Declare static each inner axis that is the same in all cases; convolutions insist on it."""
    for node in model.graph:
        for value in node.outputs:
            name = value.name or ""
            if static_shape(value) is None and all(name in case for case in cases):
                axes = zip(*(case[name] for case in cases), strict=True)
                agreed = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
                value.shape = ir.Shape(agreed)


def sized_by_data(
    model: ir.Model,
    shapes: Mapping[str, Shape],
    values: Mapping[str, Shape],
    given: Collection[str] = (),
) -> list[str]:
    """Their names, in order.

    `shapes` are any that the inputs can have. Those with `values` hold sizes, which are no data.
    Neither are the inner values that are named as `given`.
    """
    if any(is_standard(node, *SELECTING) or _finds_longest(node) for node in model.graph):
        values = {}  # A few integers may be what it selects from, or the lengths of a batch.
    if next(_walk(model, {*values, *given}), None) is None:
        return []
    walked = list(_walk(folded(model, shapes, values), {*values, *given}))
    names = {node.name for node in walked}
    unsized = {v.name for node in walked for v in node.outputs if static_shape(v) is None}
    # Folding has removed some of the sums on their sizes. An engine could not be given those.
    found, sizes = [], set[ir.Value]()
    for node in model.graph:
        read = reads(node)
        counts = not sizes.isdisjoint(read)
        if counts or node.name in names or any(value.name in unsized for value in read):
            found.append(node.name or "")
            if counts or is_standard(node, "Shape", "Size"):
                sizes.update(
                    v for v in node.outputs if not (v.dtype and v.dtype.is_floating_point())
                )
    return found


def _finds_longest(node: ir.Node) -> bool:
    lengths = node.inputs[0] if is_standard(node, "ReduceMax") else None
    return bool(lengths and _is_size(node.outputs[0]) and depends_on_data(lengths))


def _walk(model: ir.Model, given: Collection[str]) -> Iterator[ir.Node]:
    data = {value for value in fed_inputs(model.graph) if value.name not in given}
    unsized: set[ir.Value] = set()
    for node in model.graph:
        read = reads(node)
        follows = not unsized.isdisjoint(read)
        if follows or not (is_standard(node, "Shape", "Size") or data.isdisjoint(read)):
            data.update(value for value in node.outputs if value.name not in given)
        open_ = {value for value in node.outputs if static_shape(value) is None}
        if follows or (open_ and not data.isdisjoint(_deciding(node))):
            unsized |= open_
            yield node


def predicted_sizes(model: ir.Model) -> list[ir.Value]:
    """The few whole numbers that the data gives and that then size a tensor, as a speech's length.

    An engine can end in them, and the next can take them as the values of an input.
    """
    sized = (node for node in model.graph if DATA_SIZED in node.metadata_props)
    pending = [v for node in sized if node.op_type not in SELECTING for v in _deciding(node)]
    found: dict[ir.Value, None] = {}
    while pending:
        if not (depends_on_data(value := pending.pop()) and value and (node := value.producer())):
            continue
        sources = [each for each in node.inputs if each and depends_on_data(each)]
        # Of sizes that follow from each other only the first is taken, so that ranges agree.
        if is_standard(node, *_ON_SIZES) and all(map(_is_size, sources)):
            pending += sources
        elif _is_size(value):
            found[value] = None
    return list(found)


def _is_size(value: ir.Value) -> bool:
    return holds_few(value) and value.dtype != ir.DataType.BOOL


def stacks_until_stopped(node: ir.Node) -> bool:
    """Whether it is a Loop that stacks a result from each trip, and that its body can end."""
    going_on = (
        subgraphs(node)[0].outputs[0].producer() if _stacks(node) and node.inputs[1] else None
    )
    while going_on is not None and going_on.op_type == "Identity" and going_on.inputs[0]:
        going_on = going_on.inputs[0].producer()
    return going_on is not None and going_on.op_type != "Constant"


def _stacks(node: ir.Node) -> bool:
    stacked = node.outputs[len(node.inputs) - 2 :] if is_standard(node, "Loop") else ()
    return any(value.uses() or value.is_graph_output() for value in stacked)


def _deciding(node: ir.Node) -> list[ir.Value | None]:
    if _stacks(node):
        return [*reads(node)] if stacks_until_stopped(node) else [*node.inputs[:2]]
    slots = _DECIDING.get(node.op_type, ()) if is_standard(node) else ()
    return [node.inputs[slot] for slot in slots if slot < len(node.inputs)]
