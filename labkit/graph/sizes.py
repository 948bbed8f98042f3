"""Arithmetic on sizes that is done at once where they are fixed, and in the graph where not.

So one formula serves both. A size is a piece of a shape: a vector of one int64.
"""

import numpy as np
import onnx_ir as ir

from labkit.graph.analysis import constant
from labkit.graph.expressions import Term


def fixed_size(value: ir.Value | None, axis: int) -> int | None:
    size = value.shape[axis] if value is not None and value.shape is not None else None
    return size if isinstance(size, int) and size >= 0 else None


def size_of(term: Term, axis: int) -> Term:
    size = fixed_size(term.value, axis)
    return term.sizes(axis, axis + 1) if size is None else term.writer.constant([size])


def count_to(end: Term) -> Term:
    """0, 1, ..., end - 1"""
    return end.writer.constant(0).apply("Range", folded(end).apply("Squeeze"), 1)


def trailing(term: Term, axes: int) -> Term:
    """With so many axes of size one at its end, to broadcast along an earlier axis."""
    return term.along("Unsqueeze", *range(-axes, 0)) if axes else term


def folded(term: Term) -> Term:
    """The term as a constant, if it follows from constants."""
    array = contents(term)
    return term if array is None else term.writer.constant(array, term.dtype)


def contents(term: Term) -> np.ndarray | None:
    """What the term holds, if it follows from constants."""
    return _evaluate(term.value)


def _evaluate(value: ir.Value) -> np.ndarray | None:
    from onnx.reference import ReferenceEvaluator  # It takes a while to load.

    if (tensor := constant(value)) is not None:
        return tensor.numpy()
    if (node := value.producer()) is None or node.graph is not None:  # Not the formula's own.
        return None
    if "contents" not in value.meta:
        given = {each.name or "": _evaluate(each) for each in node.inputs if each}
        value.meta["contents"] = None
        if all(array is not None for array in given.values()):
            results = ReferenceEvaluator(ir.serde.serialize_node(node)).run(None, given)
            value.meta["contents"] = results[value.index() or 0]  # type: ignore[index]
    return value.meta["contents"]
