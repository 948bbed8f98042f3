"""Rewriting where types, ranks or sizes are not known beforehand."""

from collections.abc import Callable

import onnx_ir as ir

from labkit.graph.analysis import flatten
from labkit.graph.expressions import Formula, Term, replace_nodes


def replace_chain(model: ir.Model, match: Callable[[ir.Node], object], formula: Formula) -> None:
    """`replace_nodes`, with inference in between: a rewrite gives the next its types and ranks."""
    while nodes := list(filter(match, model.graph.all_nodes())):
        known = [n for n in nodes if all(v.dtype and v.shape is not None for v in n.inputs if v)]
        replace_nodes(model, known or nodes[:1], formula)
        flatten(model)


def counting(size: Term) -> Term:
    """0, 1, ... up to a piece of a shape."""
    return size.writer.constant(0).apply("Range", size.apply("Squeeze"), 1)
