"""The nodes whose tensors are sized by the data, as those after a NonMaxSuppression are."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from labkit.graph.analysis import fed_inputs, is_standard, reads, static_shape, subgraphs
from labkit.graph.shapes import folded
from labkit.shapes import Shape

SELECTING = {"NonZero": (0,), "Unique": (0,), "Compress": (1,), "NonMaxSuppression": (0, 1)}
# The inputs whose values decide the size of the result.
_DECIDING = SELECTING | {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    **{"ConstantOfShape": (0,), "Range": (0, 1, 2), "Resize": (2, 3), "Slice": (1, 2)},
}


def sized_by_data(
    model: ir.Model, shapes: Mapping[str, Shape], values: Mapping[str, Shape]
) -> list[str]:
    """Their names, in order.

    `shapes` are any that the inputs can have. Those with `values` hold sizes, which are no data.
    """
    if any(is_standard(node, *SELECTING) for node in model.graph):
        values = {}  # A few integers may be what it selects from.
    if next(_walk(model, values), None) is None:
        return []
    walked = list(_walk(folded(model, shapes, values), values))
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


def _walk(model: ir.Model, values: Mapping[str, Shape]) -> Iterator[ir.Node]:
    data = {value for value in fed_inputs(model.graph) if value.name not in values}
    unsized: set[ir.Value] = set()
    for node in model.graph:
        read = reads(node)
        follows = not unsized.isdisjoint(read)
        if follows or not (is_standard(node, "Shape", "Size") or data.isdisjoint(read)):
            data.update(node.outputs)
        open_ = {value for value in node.outputs if static_shape(value) is None}
        if follows or (open_ and not data.isdisjoint(_deciding(node))):
            unsized |= open_
            yield node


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
