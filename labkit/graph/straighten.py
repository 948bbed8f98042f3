"""Branches and loops whose course is known before a run, written out as plain nodes.

It may be known from constants, from the axes that every profile fixes, or from the *settings*:
inputs of a few whole numbers, such as a sample rate, that have the same value in every sample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.errors import RewriteError
from labkit.graph.analysis import (
    data_behind,
    fed_inputs,
    flatten,
    holds_few,
    inner_nodes,
    is_standard,
    static_shape,
    subgraphs,
)
from labkit.graph.expressions import BOOL, Term, Writer, contents, fixed_size
from labkit.graph.shapes import pin
from labkit.graph.simplify import declining, fold_constants

MOST_UNROLLED = 10_000  # Nodes.


def steering_inputs(model: ir.Model, owners: Sequence[ir.Node] = ()) -> set[str]:
    """The inputs of a few whole numbers that, with nothing but sizes, steer an If or a Loop.

    With `owners`, only those branches and loops count, and what is inside them.
    """
    found: set[str] = set()
    among = {each for owner in owners for each in (owner, *inner_nodes(owner))}
    for node in (node for node in _steered(model) if node in among or not owners):
        sources = set(data_behind(*node.inputs[:2]))
        if all(value in model.graph.inputs and holds_few(value) for value in sources):
            found |= {value.name or "" for value in sources}
    return found


def straighten(model: ir.Model, owners: Sequence[ir.Node]) -> None:
    """By the graph's "profiles", and by those of its "settings" that steer these nodes."""
    before, meta, shapes = set(_steered(model)), model.graph.meta, {}
    for value in fed_inputs(model.graph):
        ends = [shape for each in meta.get("profiles", ()) for shape in each.get(value.name, ())]
        if ends and static_shape(value) is None:
            axes = zip(value.shape or [None] * len(ends[0]), *ends, strict=True)
            shapes[value.name or ""] = [x[0] if len(set(x)) == 1 else own for own, *x in axes]
    wanted = steering_inputs(model, owners)
    pin(model, shapes, {name: x for name, x in meta.get("settings", {}).items() if name in wanted})
    left = None
    while left != (left := set(_steered(model))):  # Each that goes shows more of the sizes.
        fold_constants(model, left)
        _read_fixed_sizes(model)
        fold_constants(model, _steered(model))
        if loops := [node for node in model.graph if node.op_type == "Loop"]:
            share_weights(model)
            with declining("unroll a loop"):
                for loop in loops:
                    _unroll(model, loop)
            flatten(model)
    if before <= left:
        raise RewriteError("")


def _steered(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_standard(node, "If", "Loop")]


def _read_fixed_sizes(model: ir.Model) -> None:
    """onnxscript leaves `x.shape[1]` alone if another axis of x is dynamic."""
    for node in list(model.graph.all_nodes()):
        shape = node.inputs[0].producer() if is_standard(node, "Gather") else None  # type: ignore[union-attr]
        if shape and is_standard(shape, "Shape") and not shape.attributes:
            writer = Writer(node.name or "")
            axis = contents(writer.read(node.inputs[1]))
            size = None if axis is None or axis.ndim else fixed_size(shape.inputs[0], int(axis))
            if size is not None and not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(writer.constant(size).value)
                node.prepend(writer.nodes)


def _unroll(model: ir.Model, loop: ir.Node) -> None:
    """Unless the number of its trips is not known, or is too large."""
    (body,), writer = subgraphs(loop), Writer(loop.name or "", model.opset_imports[""])

    def known(value: ir.Value | None, absent: float) -> float | None:
        array = np.array(absent) if value is None else contents(Term(writer, value, BOOL))
        return None if array is None else array.item()

    most, going, *carried = loop.inputs
    flag = going or writer.constant(True, BOOL).value
    trips, rows = known(most, np.inf), list[list[ir.Value]]()
    while trips and len(rows) < trips and known(going and flag, 1):
        if len(writer.nodes) > MOST_UNROLLED:
            break
        given = [writer.constant(len(rows)).value, flag, *carried]
        flag, *results = write_out(body, given, writer, f"{loop.name}/{len(rows)}")
        carried = [*results[: len(carried)]]
        rows.append(results[len(carried) :])
    if not rows or (len(rows) != trips and known(going and flag, 1) != 0):
        for node in writer.nodes:  # Or they would still count as readers.
            for each in (node, *inner_nodes(node)):
                each.resize_inputs(0)
        return
    for column in zip(*rows, strict=True):
        lifted = [writer.read(value).along("Unsqueeze", 0) for value in column]
        carried.append(writer.op("Concat", *lifted, axis=0).value)
    ends = [ir.node("Identity", [value]) for value in carried]
    new = [node.outputs[0] for node in ends]
    assert loop.graph is not None
    ir.convenience.replace_nodes_and_values(
        loop.graph, loop, [loop], writer.nodes + ends, loop.outputs, new
    )


def share_weights(model: ir.Model) -> None:
    """Move those of subgraphs to the main graph, where every copy of a body can read them."""
    passes.LiftConstantsToInitializersPass()(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def write_out(body: ir.Graph, given: list[Any], writer: Writer, prefix: str) -> list[ir.Value]:
    """Write a copy of the body that reads these values, and return its results."""
    copy = body.clone(allow_outer_scope_values=True)
    passed_on = dict(zip(copy.inputs, given, strict=True))
    results = [passed_on.get(value, value) for value in copy.outputs]
    for node in copy.all_nodes():
        node.name = f"{prefix}/{node.name}"
        for value in node.outputs:  # A size may change from trip to trip.
            value.name, value.shape = value.name and f"{prefix}/{value.name}", None
    writer.nodes += copy
    copy.outputs.clear()
    ir.convenience.replace_all_uses_with(copy.inputs, given)
    copy.remove(list(copy))
    return results
