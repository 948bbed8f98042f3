"""The judge that needs no GPU to ask TensorRT: what does it refuse, misread or get wrong?"""

import shutil
from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from labkit.base.progress import announce
from labkit.base.records.check import Finding
from labkit.check.problem.findings import findings_of
from labkit.check.search.bench import Bench
from labkit.check.search.history import Asked
from labkit.check.search.refusals import Inquiry
from labkit.graph.analysis import OUTSIDE, mark, nodes_inside
from labkit.graph.recipe import Recipe
from labkit.graph.rewriting import Rewriter
from labkit.graph.rules.registry import RULES
from labkit.graph.rules.rule import Rule

_REMEMBERED = 4  # Each holds a graph in memory and its engine on disk.


class Builder:
    """`is_spared` tells whether a GPU shows this TensorRT to lack a rule's fault."""

    def __init__(
        self, bench: Bench, *, has_tensorrt: bool, is_spared: Callable[[Rule], bool] | None
    ) -> None:
        self._bench, self._has_tensorrt = bench, has_tensorrt
        self._is_spared = cache(lambda code: is_spared(RULES[code])) if is_spared else None
        self._known: dict[Recipe, Asked] = {}

    def __call__(self, recipe: Recipe, *, whole: bool = True) -> Asked:
        """Unless it has to be built `whole`, a large graph is built in pieces."""
        key = recipe.as_built()
        asked = self._known.pop(key, None)
        if asked is None or (whole and asked.inquiry and asked.inquiry.draft):
            with self._bench.trial():
                asked = self._judge(key, whole)
        self._known[key] = asked
        if len(self._known) > _REMEMBERED:
            oldest = self._known.pop(next(iter(self._known)))
            if oldest.inquiry and oldest.inquiry.folder:
                shutil.rmtree(oldest.inquiry.folder)
        return asked

    def as_written(self, recipe: Recipe) -> Asked:
        """Before any conversion, so that the nodes that it names are the model's own."""
        return self(recipe.as_written(), whole=False)

    def _judge(self, recipe: Recipe, whole: bool) -> Asked:
        graph = self._bench.lowered(recipe)
        nodes = nodes_inside(graph)
        wrong = [found for node in nodes for found in findings_of("miscomputed", node, node)]
        unconfirmed = list(dict.fromkeys(found.code for found in wrong))
        if self._is_spared:  # What has no rewrite is a finding whatever the GPU gives.
            spared = {c for c in unconfirmed if RULES[c].rewrites and self._is_spared(c)}
            wrong, unconfirmed = [found for found in wrong if found.code not in spared], []
        if self._has_tensorrt:
            announce(f"asking TensorRT to build {len(nodes):,} nodes in {recipe.precision}")
            inquiry, findings = self._ask(_safe_to_build(graph, wrong), recipe, whole)
        else:
            inquiry = None
            findings = [found for node in nodes for found in findings_of("refusal", node, node)]
        explained = {found.node for found in findings}
        findings += [found for found in wrong if found.node not in explained]
        return Asked(recipe, inquiry, findings, unconfirmed)

    def _ask(self, graph: ir.Model, recipe: Recipe, whole: bool) -> tuple[Inquiry, list[Finding]]:
        """About sizes that depend on the data, TensorRT is asked once, and not node by node."""
        problem = self._bench.problem
        if recipe.by_data and problem.reference and recipe == Recipe(by_data=recipe.by_data):
            around = graph.clone()
            mark(around, OUTSIDE, recipe.by_data)
            inquiry = Inquiry(around, problem).run(whole=whole)
            if not inquiry.builds_as_one():
                first = next(node for node in graph.graph if node.name in recipe.by_data)
                found = findings_of("data-sized", first, first)
                return inquiry, found + [f for f in inquiry.found if f.node != first.name]
        inquiry = Inquiry(graph, problem).run(whole=whole)
        return inquiry, inquiry.found


def _safe_to_build(graph: ir.Model, wrong: list[Finding]) -> ir.Model:
    """The graph, with the nodes rewritten on which the builder would hang."""
    rewriter = Rewriter(graph)
    for code in dict.fromkeys(found.code for found in wrong if RULES[found.code].hangs):
        rewriter.repair_by(RULES[code], RULES[code].nodes_in(rewriter.graph))
    return rewriter.graph
