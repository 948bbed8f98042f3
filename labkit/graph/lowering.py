"""From a flattened graph and a recipe to the graph that is built. Neither is changed."""

from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import (
    DATA_SIZED,
    NO_TF32,
    OUTSIDE,
    WIDE,
    inner_nodes,
    mark,
    marked,
    node_names,
    unfuse,
)
from labkit.graph.guards import add_guards
from labkit.graph.precision import tf32
from labkit.graph.precision.casts import HALVES, narrow_nodes, widen
from labkit.graph.precision.convert import always_fp32, halve
from labkit.graph.quantize import quantized
from labkit.graph.recipe import SPLITTING, WIDE_CODES, Recipe
from labkit.graph.rewriting import with_rewrites
from labkit.graph.simplify import raise_opset
from labkit.graph.spelling import FASTER, FP32_SUMS, respell


def lower(graph: ir.Model, recipe: Recipe) -> ir.Model:
    model = unrounded(graph, recipe)
    spellings = (*(FASTER if recipe.respelled else ()), *(FP32_SUMS if recipe.fp32_sums else ()))
    if spellings and recipe.floats in HALVES:
        respell(model, spellings, in_fp32(model, recipe) | always_fp32(model))
    wide = in_fp32(model, recipe)
    if written := narrow_nodes(model) & wide:
        widen(model, written)
    if recipe.floats in HALVES:
        halve(model, recipe.floats, wide, wide_codes=WIDE_CODES not in recipe.needless)
    if SPLITTING in recipe.needless:
        mark(model, NO_TF32, recipe.exact)
    else:
        tf32.split_products(model, recipe.exact - recipe.outside)
    return finished(model, recipe)


def finished(model: ir.Model, recipe: Recipe) -> ir.Model:
    """The last part of `lower`, in place: the guards and the cuts."""
    add_guards(model, recipe.bounds)
    unfuse(model, recipe.cuts)
    return model


def unrounded(graph: ir.Model, recipe: Recipe) -> ir.Model:
    """The first half of `lower`: rewritten, quantised and marked, but in the graph's own floats."""
    model = with_rewrites(graph, recipe.rewrites)
    if recipe.exact:
        with suppress(RewriteError):  # Then its products are in fp32, and not split.
            raise_opset(model, tf32.OPSET)
    mark(model, DATA_SIZED, recipe.by_data)
    mark(model, OUTSIDE, recipe.outside)
    if recipe.quantized:
        names = recipe.quantized - in_fp32(model, recipe)
        model = quantized(model, recipe.precision, names, recipe.ranges)
    return model


def in_fp32(model: ir.Model, recipe: Recipe) -> set[str]:
    """The nodes of the rewritten graph that the recipe, or a rewrite, keeps from 16 bits."""
    named = {*recipe.fp32, *recipe.exact, *recipe.outside, *recipe.by_data}
    named = heirs(model, named) | set(marked(model.graph, WIDE))
    owners = (node for node in model.graph.all_nodes() if node.name in named)
    return named | {inner.name or "" for owner in owners for inner in inner_nodes(owner)}


def heirs(model: ir.Model, names: Collection[str]) -> set[str]:
    """Those of these nodes that are left, and those that replaced the rest, as "name/Add_3"."""
    present = node_names(model)
    gone = set(names) - present
    found = present.intersection(names)
    for name in present if gone else ():
        if not gone.isdisjoint(accumulate(name.split("/"), "{}/{}".format)):
            found.add(name)
    return found
