"""Scatters that TensorRT refuses. Those that reduce become a sort and a total for each target."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import (
    FP32,
    INT32,
    INT64,
    Term,
    contents,
    fixed_size,
    size_of,
    trailing,
)
from labkit.graph.rules.indexing import segments
from labkit.graph.rules.indexing.bits import floor_divide
from labkit.graph.rules.indexing.sorting import positions
from labkit.graph.rules.rule import Rule

_OPERATORS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min", "mean": "Add"}
Layout = tuple[segments.Segments, Term, int | None, Callable[[Term, Term], Term]]
"""The targets, the updates as a row each, its length, and how totals take the data's shape."""


def _scatter(node: ir.Node, data: Term, indices: Term, updates: Term) -> Term:
    if (reduction := node.attributes.get_string("reduction", "")) not in _OPERATORS:
        raise RewriteError(f"reduces by {reduction}, which ONNX does not define")
    if data.dtype == ir.DataType.UINT8:
        raise RewriteError("computes in uint8, which TensorRT has only for inputs and outputs")
    writer, op_type, floats = data.writer, _OPERATORS[reduction], data.dtype.is_floating_point()
    dtype = INT32 if data.dtype.bitwidth < 32 and not floats else data.dtype
    if reduction == "mean" and (data.dtype.bitwidth < 32 or not floats):
        dtype = FP32 if floats else INT64  # The sum may not fit where the mean does.
    low, high = (-np.inf, np.inf) if floats else (dtype.min, dtype.max)
    neutral = writer.constant({"Add": 0, "Mul": 1, "Max": low, "Min": high}[op_type], dtype)
    lay_out = _slices if node.op_type == "ScatterND" else _elements
    targets, rows, columns, restore = lay_out(node, data, indices, updates)

    def combined(rows: Term) -> Term:
        return restore(segments.totals(rows, targets, op_type, neutral, columns), neutral)

    result = data.cast(dtype).apply(op_type, combined(rows.cast(dtype)))
    if reduction == "mean":
        count = combined(writer.constant(1, dtype).apply("Expand", rows.sizes(0, 2))) + 1
        result = result / count if floats else floor_divide(result, count)
    return result.cast(data.dtype)


def _slices(node: ir.Node, data: Term, indices: Term, updates: Term) -> Layout:
    depth, rank = indices.fixed(-1), len(indices.shape) - 1
    places = [indices.take(i, rank) for i in range(depth)]
    targets = _targets(places, _product(indices.shape[:-1]), data, range(depth))
    shape = data.apply("Shape", dtype=INT64)
    rows, columns = updates.apply("Flatten", axis=rank), _product(data.shape[depth:])
    return targets, rows, columns, lambda totals, _: totals.apply("Reshape", shape, allowzero=1)


def _elements(node: ir.Node, data: Term, indices: Term, updates: Term) -> Layout:
    """The axes along which the index only repeats make a row, and the others choose its target."""
    writer, (index, sizes) = data.writer, _unexpanded(indices, len(data.shape))
    rank = len(sizes)
    axis = node.attributes.get_int("axis", 0) % rank
    features = [i for i in range(rank) if sizes[i] == 1 and i != axis]
    chosen = [i for i in range(rank) if i not in features]
    turned = updates.transpose(*chosen, *features)
    stated = updates.shape if updates.value.shape is not None else [None] * rank
    lengths = [stated[i] or (sizes[i] if sizes[i] != 1 else None) for i in chosen]
    counts = writer.pieces(*(lengths[n] or updates.sizes(i, i + 1) for n, i in enumerate(chosen)))
    places = [trailing(positions(n), len(chosen) - 1 - i) for i, n in enumerate(counts)]
    own = index.along("Squeeze", *features) if features else index
    places[chosen.index(axis)] = own.apply("Expand", writer.op("Concat", *counts, axis=0))
    targets = _targets(places, _product(lengths), data, chosen)

    def restore(totals: Term, neutral: Term) -> Term:
        pieces = [(data if i in chosen else updates).sizes(i, i + 1) for i in chosen + features]
        totals = writer.reshape(totals, *pieces).transpose(*np.argsort(chosen + features).tolist())
        if all(stated[i] and stated[i] == data.shape[i] for i in features):
            return totals
        missing = data.sizes(0, rank) - totals.sizes(0, rank)  # The updates may be narrower.
        return totals.apply("Pad", (missing * 0).apply("Concat", missing, axis=0), neutral)

    columns = _product([stated[i] or data.shape[i] for i in features])
    return targets, turned.apply("Flatten", axis=len(chosen)), columns, restore


def _unexpanded(indices: Term, rank: int) -> tuple[Term, list[int | None]]:
    """The index with size 1 on each axis along which it is known to repeat, and its shape."""
    if (array := contents(indices)) is not None:
        for axis in range(rank):
            if array.size and (array == array.take([0], axis)).all():
                array = array.take([0], axis)
        return indices.writer.constant(array), list(array.shape)
    maker = indices.value.producer()
    source = maker.inputs[0] if maker and is_standard(maker, "Expand") else None
    if source is None or source.shape is None:
        return indices, indices.shape if indices.value.shape is not None else [None] * rank
    index, sizes = _unexpanded(Term(indices.writer, source, indices.dtype), len(source.shape))
    added = range(rank - len(sizes))
    return index.along("Unsqueeze", *added) if added else index, [*[1] * len(added), *sizes]


def _targets(
    places: Sequence[Term], length: int | None, data: Term, axes: Sequence[int]
) -> segments.Segments:
    """`places` on these axes of the data broadcast to `length` elements, unless that is dynamic."""
    flat, count = data.writer.constant([0], INT32), data.writer.constant([1])
    for place, axis in zip(places, axes, strict=True):
        size, place = size_of(data, axis), place.cast(INT32)
        end = size.cast(INT32)
        place = (place < 0).where(place + end, place)
        # An index out of bounds has no meaning, but it must not write outside a tensor.
        inside = place.clamp(0, end - 1)
        if (same := contents(inside.equals(place))) is not None and not same.all():
            raise RewriteError(f"has an index outside axis {axis}")
        flat = flat * end + inside
        count *= size
    flat, most = data.writer.reshape(flat, -1), _product([data.shape[i] for i in axes])
    if most is not None and (known := contents(flat)) is not None:
        return segments.of_constant(known, most, data)
    return segments.of_variable(flat, length, count, most)


def _product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(size or 0 for size in sizes)


@Rule(
    code="scatter-reduction",
    meaning="""A ScatterND or ScatterElements that combines its updates, where the plain one
    overwrites. torch writes them for `index_add`, `scatter_add` and `scatter_reduce`. The repair
    sorts the updates by target, then gathers and combines those of each target, in a fixed order.
    Constant indices are sorted beforehand. It takes add, mul, max, min and mean, and dynamic sizes.
    It declines more than 4 million indices that come at run time; an index that is expanded over
    features counts once.""",
    on=("ScatterND", "ScatterElements"),
    formula=_scatter,
    fix="Where the graph is fixed, make the indices constants. A rewrite sorts those that come at "
    "run time, which takes about five times as long as torch's atomic updates.",
)
def scatter_reduction(node: ir.Node) -> str | None:
    reduction = node.attributes.get_string("reduction", "none")
    message = f"This {node.op_type} reduces by {reduction}, which TensorRT lacks."
    return None if reduction == "none" else message


def _may_have_more_indices(node: ir.Node) -> bool:
    axis = node.attributes.get_int("axis", 0)
    places, indices = (fixed_size(value, axis) for value in node.inputs[:2])
    return indices is not None and (places is None or indices > places)


def _on_longer_data(node: ir.Node, data: Term, indices: Term, updates: Term) -> Term:
    axis = node.attributes.get_int("axis", 0) % len(data.shape)
    size = data.sizes(axis, axis + 1)
    indices = (indices < 0).where(indices + size.cast(indices.dtype), indices)
    added = data.writer.constant([0, fixed_size(node.inputs[1], axis) or 0])
    longer = data.writer.op("Pad", data, added, None, data.writer.constant([axis]))
    return longer.apply("ScatterElements", indices, updates, axis=axis).slice(0, size, axis)


SCATTER_TOO_MANY = Rule(
    code="scatter-too-many",
    meaning="""A ScatterElements with more indices along its axis than the data has places, as when
    sparse attention marks the keys that it has chosen. The repair scatters into a padded copy.""",
    on=("ScatterElements",),
    when=_may_have_more_indices,
    message="This ScatterElements has more indices than places, which TensorRT refuses.",
    formula=_on_longer_data,
    fix="Pad the data along that axis to the number of indices, and cut the result back.",
)
