"""Branches, loops and lists of tensors."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import (
    constant,
    declared_shape,
    depends_on_data,
    is_sequence,
    is_standard,
    remove_dead_nodes,
    subgraphs,
    values_of,
)
from labkit.graph.expressions import INT64, Term, Writer, constant_input, replace_nodes
from labkit.graph.rules.rule import OUTSIDE_TENSORRT, Rule
from labkit.graph.shapes import stacks_until_stopped
from labkit.graph.simplify import fold_constants
from labkit.graph.straighten import share_weights, write_out

# What works on each element alike, whatever the shape, if its other inputs are scalars.
_ELEMENTWISE = (
    *("Identity", "Cast", "Dropout", "Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "Softplus"),
    *("Abs", "Neg", "Exp", "Log", "Sqrt", "Erf", "Clip", "Add", "Sub", "Mul", "Div", "Pow"),
)
_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
_EDITS = ("SequenceInsert", "SequenceErase", "Identity")
Item = Callable[[], Term]
"""Writes an item's nodes, so that there are none for the items that nobody reads."""


def _owner(inside: ir.Node) -> ir.Node | None:
    """The If that holds the node, found in the graph that the node reads from."""
    branch, outer = inside.graph, inside.inputs[0].graph if inside.inputs[0] else None
    nodes = outer.all_nodes() if outer is not None and outer is not branch else ()
    return next((n for n in nodes if is_standard(n, "If") and branch in subgraphs(n)), None)


def repair(model: ir.Model) -> None:
    """Of the Ifs that can be repaired. TensorRT may take the others, at sizes that are fixed."""
    nodes = [node for node in model.graph.all_nodes() if is_standard(node, "If")]
    refused = if_rank_mismatch.nodes_in(model)
    for node in reversed(nodes):  # An earlier one may be read by a later one.
        if node.graph is None or (squeeze := _squeeze_of(node)) is None:
            continue
        (source, axes), after = squeeze, {node.outputs[0]}
        if _never_one(model, source, axes) or _meet(model, min(axes), after):
            for value in after:
                value.shape = None  # It was one branch's.
            for branch in subgraphs(node):
                for step in branch:
                    step.resize_inputs(0)  # Or it would still count as a reader.
            replace_nodes(model, [node], lambda _, flag, kept=source: flag.writer.read(kept))
            remove_dead_nodes(model)
    if all(node.graph is not None for node in refused):
        raise RewriteError(
            f"the rank of the result of node {refused[0].name!r} depends on a size, and no later "
            "Reshape makes up for it"
        )


def _squeeze_of(node: ir.Node) -> tuple[ir.Value, list[int]] | None:
    """What one branch squeezes and the other passes on, and the lowest that the axes can be."""
    steps = {step.op_type: step for branch in subgraphs(node) for step in branch}
    steps.pop("Constant", None)
    if len(node.outputs) != 1 or steps.keys() != {"Squeeze", "Identity"}:
        return None
    if {step.outputs[0] for step in steps.values()} != {b.outputs[0] for b in subgraphs(node)}:
        return None
    source, axes = steps["Squeeze"].inputs[0], _numbers(steps["Squeeze"], 1)
    if source is not steps["Identity"].inputs[0] or not (source and axes):
        return None
    axes = [axis if axis >= 0 else axis + _least_rank(source) for axis in axes]
    return (source, axes) if min(axes) >= 0 else None


def _least_rank(value: ir.Value) -> int:
    maker = value.producer()
    if maker and is_standard(maker, "If") and (earlier := _squeeze_of(maker)):
        return _least_rank(earlier[0]) - len(earlier[1])
    return len(value.shape or ())


def _never_one(model: ir.Model, source: ir.Value, axes: list[int]) -> bool:
    """Then the branch that squeezes could only fail, so the other is the one that is meant."""
    profiles = model.graph.meta.get("profiles", ())
    sizes = [source.shape[axis] for axis in axes] if source.shape else []
    named = {size.value for size in sizes if isinstance(size, ir.SymbolicDim)} - {None}
    return bool(profiles) and any(
        isinstance(size, ir.SymbolicDim)
        and size.value in named
        and all(given.name in p and p[given.name][0][axis] > 1 for p in profiles)
        for given in model.graph.inputs
        for axis, size in enumerate(given.shape or ())
    )


def _meet(model: ir.Model, kept: int, after: set[ir.Value]) -> bool:
    """Whether the readers of `after` need only its elements in order and its first `kept` sizes.

    The values on the way, whose rank changes too, are added to it.
    """
    for node in model.graph.all_nodes():
        if after.isdisjoint(node.inputs):
            continue
        alone = all(value is None or value.shape == () or value in after for value in node.inputs)
        if is_standard(node, *_ELEMENTWISE) and len(node.outputs) == 1 and alone:
            after.add(node.outputs[0])
        elif not after.isdisjoint(node.inputs[1:]) or not _ignores_rank(node, kept):
            return False
    return not any(value.is_graph_output() for value in after)


def _ignores_rank(reader: ir.Node, kept: int) -> bool:
    if is_standard(reader, "Reshape"):
        return bool(reader.attributes.get_int("allowzero")) or _copies_no_size(reader, kept)
    if is_standard(reader, "Flatten"):
        return 0 <= reader.attributes.get_int("axis", 1) <= kept
    sizes = reader.outputs[0]
    if not is_standard(reader, "Shape") or reader.attributes or sizes.is_graph_output():
        return False
    sizes.shape = None
    read = (_numbers(user, 1) if user.op_type == "Gather" else None for user in sizes.consumers())
    return all(axes and min(axes) >= 0 and max(axes) < kept for axes in read)


def _copies_no_size(reshape: ir.Node, kept: int) -> bool:
    """A 0 in a shape copies the input's size there. One computed from sizes is 0 only if empty."""
    if (sizes := _numbers(reshape, 1)) is not None:
        return 0 not in sizes[kept:]
    maker = reshape.inputs[1] and reshape.inputs[1].producer()
    if not maker or not is_standard(maker, "Concat", "Shape") or depends_on_data(*maker.outputs):
        return False
    pieces = range(len(maker.inputs)) if maker.op_type == "Concat" else ()
    return all(0 not in (_numbers(maker, slot) or ()) for slot in pieces)


def _numbers(node: ir.Node, slot: int) -> list[int] | None:
    known = constant_input(node, slot)
    return None if known is None else known.ravel().tolist()


@Rule(
    code="if-rank-mismatch",
    meaning="""An If whose branches differ in rank, as torch writes for `squeeze` on a dynamic axis.
    It builds at one fixed shape, so it is no finding if `--shapes` fixes that axis. The repair
    drops the squeeze where a later Reshape or Flatten gives both branches one shape, or where the
    profile keeps that axis of an input above 1. Otherwise the rank does change with the size, which
    no engine can do, and it declines.""",
    repair=repair,
    fix="Give both branches one rank. torch writes such an If for squeeze(dim) on a dynamic axis: "
    "index or reshape in its place, or fix that axis with --shapes.",
)
def if_rank_mismatch(node: ir.Node) -> str | None:
    if is_standard(node, "Squeeze") and (owner := _owner(node)):
        node = owner  # TensorRT names the Squeeze if its axis is never 1.
    branches = subgraphs(node) if is_standard(node, "If") else []
    for pair in zip(*(branch.outputs for branch in branches), strict=False):
        ranks = sorted({len(v.shape) for v in pair if v.shape is not None})
        if len(ranks) > 1:
            return f"If has branches of rank {ranks[0]} and {ranks[1]}."
    return None


def _both_branches(model: ir.Model) -> None:
    """Lay the two results end to end, and cut out the one that is meant."""

    def formula(node: ir.Node, flag: Term) -> list[Term]:
        writer, results = flag.writer, []
        branches = (node.attributes[f"{name}_branch"].as_graph() for name in ("then", "else"))
        pairs = [write_out(each, [], writer, f"{node.name}/{i}") for i, each in enumerate(branches)]
        flag = writer.reshape(flag, 1)
        for pair in zip(*pairs, strict=True):
            yes, no = map(writer.read, pair)
            joined = writer.reshape(yes, -1).apply("Concat", writer.reshape(no, -1), axis=0)
            shapes = [each.apply("Shape", dtype=INT64) for each in (yes, no)]
            first, second = (shape.apply("ReduceProd") for shape in shapes)
            taken = joined.slice(flag.where(0, first), flag.where(first, first + second), 0)
            results.append(writer.reshape(taken, flag.where(*shapes)))
        return results

    share_weights(model)
    replace_nodes(model, if_shape_mismatch.nodes_in(model)[::-1], formula)


@Rule(
    code="if-shape-mismatch",
    meaning="""An If whose branches differ in shape, before TensorRT 10.11. The repair computes both
    branches, and takes one result. A check leaves the If outside if a branch cannot run where it is
    not taken.""",
    on=("If",),
    repair=_both_branches,
    fix="Pad both branches to one shape, or use TensorRT 10.11 or later.",
)
def if_shape_mismatch(node: ir.Node) -> str | None:
    pairs = list(zip(*(branch.outputs for branch in subgraphs(node)), strict=False))
    shapes = [[declared_shape(value) for value in pair] for pair in pairs]
    alike_in_rank = all(a is not None and b is not None and len(a) == len(b) for a, b in shapes)
    if alike_in_rank and any(a.shape != b.shape for a, b in pairs):
        return "This If's branches differ in shape."
    return None


LOOP_PADDED = Rule(
    code="loop-padded",
    meaning="""A Loop that stacks a result from each trip, and that its body can end early. TensorRT
    gives as many rows as the Loop could have had trips.""",
    stage="miscomputed",
    when=stacks_until_stopped,
    message="TensorRT pads this Loop's stacked results to the most trips that it could make.",
    fix=f"Give the Loop a fixed number of trips, and return a count too. {OUTSIDE_TENSORRT}",
    example="""g (float[1] x) => (float[n,1] y) <bool go = {1}, int64 most = {99}, float end = {50}>
        { first = Sigmoid(x)
          last, y = Loop(most, go, first) <body = b (int64 i, bool c, float[1] v)
            => (bool d, float[1] w, float[1] o)
            { w = Add(v, v)  e = Less(w, end)  d = Squeeze(e)  o = Identity(w) }> }""",
)


def as_tensors(model: ir.Model) -> None:
    # One at a time, since a position may be computed from an earlier length.
    while reader := next((n for n in model.graph.all_nodes() if is_standard(n, *_READERS)), None):
        counts = reader.op_type == "SequenceLength"
        replace_nodes(model, [reader], _read)
        if counts:
            fold_constants(model)
    remove_dead_nodes(model)
    if left := sequence.nodes_in(model):
        name = left[0].name
        raise RewriteError(f"the list of node {name!r} is not one that is only read as tensors")


def _read(node: ir.Node, listed: Term, position: Term | None = None) -> Term:
    writer, maker = listed.writer, listed.value.producer()
    if maker and is_standard(maker, "SplitToSequence"):  # These need no fixed length.
        count, piece = _split(writer, maker)
        if node.op_type == "SequenceLength" and isinstance(count, Term):
            return count.apply("Squeeze")
        if position and isinstance(count, Term) and _number(position.value) >= 0:
            return piece(_number(position.value))
    items = _items(writer, listed.value)
    if position:
        return items[_place(position.value, len(items), len(items))]()
    if node.op_type == "SequenceLength":
        return writer.constant(len(items))
    if not items:
        raise RewriteError("joins an empty list")
    axis, parts = node.attributes["axis"].as_int(), [item() for item in items]
    if node.attributes.get_int("new_axis"):
        parts = [part.along("Unsqueeze", axis) for part in parts]
    return writer.op("Concat", *parts, axis=axis)


def _items(writer: Writer, listed: ir.Value | None) -> list[Item]:
    edits = []
    while (maker := listed and listed.producer()) and is_standard(maker, *_EDITS):
        edits.append(maker)
        listed = maker.inputs[0]
    items: list[Item]
    if maker and is_standard(maker, "SequenceEmpty", "SequenceConstruct"):
        items = [partial(writer.read, value) for value in maker.inputs]
    elif maker and is_standard(maker, "SplitToSequence"):
        count, piece = _split(writer, maker)
        if isinstance(count, Term):
            raise RewriteError(f"needs the length of the list that {maker.name!r} splits off")
        items = [partial(piece, index) for index in range(count)]
    else:
        source = f"the {maker.op_type} {maker.name!r}" if maker else "an input"
        raise RewriteError(f"reads a list from {source}, whose length is not known")
    for edit in reversed(edits):
        _, first, second = (*edit.inputs, None, None)[:3]
        if edit.op_type == "SequenceInsert":
            items.insert(_place(second, len(items), len(items) + 1), partial(writer.read, first))
        elif edit.op_type == "SequenceErase":
            del items[_place(first, len(items), len(items))]
    return items


def _split(writer: Writer, node: ir.Node) -> tuple[int | Term, Callable[[int], Term]]:
    """How many pieces there are, and how to cut one."""
    whole, axis = writer.read(node.inputs[0]), node.attributes.get_int("axis", 0)
    given = node.inputs[1] if len(node.inputs) > 1 else None
    split = writer.read(given).cast(ir.DataType.INT64) if given else writer.constant(1)
    if given and (listed := writer.read(given).shape):
        if listed[0] is None:
            raise RewriteError(f"needs the number of sizes that {node.name!r} splits by")
        pieces = writer.ops("Split", [whole, split], [whole.dtype] * listed[0], axis=axis)
        return len(pieces), pieces.__getitem__

    def piece(index: int) -> Term:
        if not given and not node.attributes.get_int("keepdims", 1):
            return whole.take(index, axis)
        step = split.along("Unsqueeze", 0)
        return whole.slice(step * index, step * (index + 1), axis)

    size = whole.shape[axis] if whole.value.shape else None
    if size is not None and (not given or constant(given) is not None):
        return len(range(0, size, _number(given) if given else 1)), piece
    return (whole.sizes(axis, axis + 1) + split - 1) / split, piece


def _place(position: ir.Value | None, length: int, places: int) -> int:
    """One of so many `places`, by default the last. A negative one counts back from `length`."""
    index = _number(position) if position else places - 1
    if not -length <= index < places:
        raise RewriteError(f"meets the position {index} in a list of {length}")
    return index + length if index < 0 else index


def _number(value: ir.Value) -> int:
    if (known := constant(value)) is None:
        raise RewriteError(f"needs a constant position, which {value.name!r} is not")
    return int(known.numpy().item())


@Rule(
    code="sequence",
    meaning="""A list of tensors, which ONNX calls a sequence. TensorRT has only tensors. The repair
    follows the list from where it is made, and hands its items straight to their readers. It
    declines a list that is an input or an output of the graph, of an If or of a Loop, and a
    position that depends on the data. Of a split along a dynamic axis, it takes only items counted
    from the start, and the length.""",
    repair=as_tensors,
    fix="Keep the items in one tensor, as torch.stack does.",
)
def sequence(node: ir.Node) -> str | None:
    named = is_standard(node) and "Sequence" in node.op_type and node.op_type != "ReverseSequence"
    if named or any(map(is_sequence, values_of(node))):
        return f"{node.op_type} works on a list of tensors, and TensorRT has no lists."
    return None
