"""The moves for a graph that TensorRT does not take, or that overflows."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from labkit.check.search.history import Asked, Overflows, Step
from labkit.check.search.loop import Case
from labkit.check.search.number_moves import AS_WRITTEN
from labkit.errors import LabkitError, RewriteError
from labkit.graph.analysis import node_names, nodes_inside
from labkit.graph.lowering import heirs
from labkit.graph.partition import top_level_owners, widened
from labkit.graph.precision.arithmetic import operations
from labkit.graph.rewriting import Rewriter
from labkit.graph.rules.registry import RULES

_LARGE_WARP = 1 << 18  # Values in its largest tensor.


def keep_overflows_wide(case: Case, found: Overflows) -> Iterator[Step]:
    yield Step("keep an overflow in fp32", case.recipe.plus("fp32", found.nodes))


def keep_refused_wide(case: Case, asked: Asked) -> Iterator[Step]:
    """A node that TensorRT lacks in 16 bits gets a second try in fp32."""
    if asked.recipe.precision != "fp32":
        if case.recipe.respelled or case.recipe.fp32_sums:
            yield Step(AS_WRITTEN, case.recipe.plainly_spelled())
        blamed, own = {f.node for f in asked.findings}, node_names(case.bench.graph(case.recipe))
        yield Step("keep a refused node in fp32", case.recipe.plus("fp32", blamed & own))
        # A cast that the conversion has added is refused for what it is fused with.
        casts = [n for n in case.bench.lowered(case.recipe).graph if n.name in blamed - own]
        beside = {each.name for n in casts for each in (*n.predecessors(), *n.successors())}
        yield from go_outside(case, beside)
        raise RewriteError(
            f"TensorRT refuses the graph as it would be built in {case.recipe.floats}"
        )


def leave_out_what_hangs(case: Case, asked: Asked) -> Iterator[Step]:
    """A rewrite on which the builder hangs has failed, so its nodes run outside."""
    if asked.inquiry and asked.inquiry.hung:
        rewritten = [name for rewrite in case.recipe.rewrites for name in rewrite.nodes]
        yield from go_outside(case, heirs(case.bench.graph(case.recipe), rewritten))


def leave_warps_to_the_kernel(case: Case, asked: Asked) -> Iterator[Step]:
    """As gathers, a large 5D grid_sample takes minutes to build, and is slow."""
    warps = {found.node for found in asked.findings if found.code == "grid-sample-5d"}
    seen = case.bench.activations(case.recipe)[0] if case.bench.samples else {}
    nodes = [node for node in case.bench.graph(case.recipe).graph if node.name in warps]
    if any(operations(node, seen) > _LARGE_WARP for node in nodes):
        if case.bench.workdir.has_gpu:
            with suppress(LabkitError):  # Without nvcc, torch's own operator runs it.
                case.bench.workdir.worker.call("labkit.engine.kernel.compile:build_kernel")
        yield from go_outside(case, warps)


def leave_out_what_has_no_rewrite(case: Case, asked: Asked) -> Iterator[Step]:
    """Before any rewrite, so that none is spent on nodes that go along with these."""
    refused = {each.node for each in asked.inquiry.refusals} if asked.inquiry else set()
    # What TensorRT refuses may yield to a general means, though no rule repairs it.
    found = [f for f in asked.findings if not RULES[f.code].rewrites]
    nodes = [f.node for f in found if f.node not in refused or RULES[f.code].stage == "data-sized"]
    yield from go_outside(case, nodes)


def rewrite(case: Case, asked: Asked) -> Iterator[Step]:
    rewriter = Rewriter(case.bench.graph(case.recipe))
    stages = {RULES[found.code].stage for found in asked.findings}
    refusals = asked.inquiry.refusals if asked.inquiry else []
    if "miscomputed" in stages:
        rewriter.repair_miscomputed()
    elif refusals:
        rewriter.repair_refused(refusals)
    for code in dict.fromkeys(
        f.code for f in asked.findings if RULES[f.code].stage == "misreading"
    ):
        names = {found.node for found in asked.findings if found.code == code}
        if nodes := [node for node in nodes_inside(rewriter.graph) if node.name in names]:
            rewriter.repair_by(RULES[code], nodes)
    if not rewriter.rewrites:
        raise RewriteError(rewriter.declined[0] if rewriter.declined else "it has no rewrite")
    recipe = replace(case.recipe, rewrites=(*case.recipe.rewrites, *rewriter.rewrites))
    case.bench.activations(recipe)  # If it does not run, the next move is tried.
    recipe = replace(recipe, by_data=case.bench.problem.find_data_sized(rewriter.graph))
    yield Step("rewrite", recipe.plus("outside", ()))


def leave_out_the_refused(case: Case, asked: Asked) -> Iterator[Step]:
    refusals = asked.inquiry.refusals if asked.inquiry else []
    wrong = [found for found in asked.findings if RULES[found.code].stage == "miscomputed"]
    names = [found.node for found in wrong or asked.findings]
    yield from go_outside(case, names if wrong else [*names, *(each.node for each in refusals)])


def go_outside(case: Case, names: Collection[str | None]) -> Iterator[Step]:
    """With the neighbours that spare a copy. Only a graph that has a reference can be cut."""
    graph = case.bench.graph(case.recipe)
    owners = top_level_owners(graph)
    recipe = case.recipe.plus("outside", [owners[name].name for name in names if name in owners])
    if case.bench.samples and recipe != case.recipe:
        cheapest = widened(graph, recipe.outside, case.bench.activations(recipe)[0])
        yield Step("go outside", recipe.plus("outside", cheapest))
