"""A build with exact rewrites: always of what would be wrong, on request of what is refused."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from labkit.base.records.engine import EngineRecord
from labkit.engine.network import Network
from labkit.engine.options import BuildOptions
from labkit.errors import BuildError, ParseError, PrecisionError
from labkit.graph.analysis import flatten, require_nodes
from labkit.graph.lowering import lower
from labkit.graph.model_file import as_file
from labkit.graph.precision.casts import HALVES
from labkit.graph.precision.convert import require_halved
from labkit.graph.precision.fragile import fragile_nodes
from labkit.graph.recipe import Recipe
from labkit.graph.rewriting import Rewriter
from labkit.graph.rules.rule import Failure

MOST_ROUNDS = 30
Built = tuple[bytes, EngineRecord]
Result = TypeVar("Result")


def converted(model: ir.Model, options: BuildOptions, repaired: ir.Model | None = None) -> ir.Model:
    """The graph that these options build. They name the nodes of `model`, before any repair."""
    graph = repaired or model
    if options.precision not in HALVES:
        return graph
    flatten(model)
    require_nodes(model, options.keep_fp32, "keep_fp32")
    recipe = Recipe(options.precision).plus("fp32", options.keep_fp32)
    if options.guard and options.precision == "fp16":
        recipe = recipe.plus("fp32", fragile_nodes(graph))
    graph = lower(graph, recipe)
    require_halved(graph, options.precision)
    return graph


def build_repaired(
    source: Path, model: ir.Model, options: BuildOptions, build: Callable[..., Built]
) -> Built:
    """`build` is `build_plan` with all but the file and the graph."""
    if options.repair or options.guard:
        flatten(model)  # The rules read shapes, and TensorRT can only name a node that has a name.
    model.graph.meta["profiles"] = options.profiles  # A rewrite may hold for some sizes only.
    rewriter = Rewriter(model)
    if options.guard and not rewriter.repair_miscomputed():
        raise BuildError(f"refusing to build a wrong engine: {rewriter.declined[0]}")

    def attempt() -> Built:
        try:
            graph = converted(model, options, rewriter.graph)
        except PrecisionError:  # A node with no 16-bit form may have a rewrite that has one.
            if options.repair:
                _parse(rewriter.graph)
            raise
        return build(source if graph is model and not options.repair else None, graph.clone())

    if options.repair:
        plan, record = _until_taken(attempt, rewriter)
    else:
        try:
            plan, record = attempt()
        except BuildError as error:
            flatten(model)
            raise _with(error, _prospect(attempt, rewriter)) from None
    return plan, replace(record, repairs=[*map(str, rewriter.rewrites), *record.repairs])


def _until_taken(attempt: Callable[[], Result], rewriter: Rewriter) -> Result:
    """Repair what TensorRT refuses, and ask it again."""
    for _ in range(MOST_ROUNDS):
        try:
            return attempt()
        except BuildError as error:
            each, refused = error.refusals if isinstance(error, ParseError) else [error], error
        rewriter.declined.clear()
        failures = [Failure("builder", refusal.node, str(refusal)) for refusal in each]
        if not (rewriter.repair_refused(failures) and rewriter.repair_miscomputed()):
            raise _with(refused, f"There is no repair: {rewriter.declined[0]}.")
    raise _with(refused, f"There is no repair: {MOST_ROUNDS} rounds of rewrites were not enough.")


def _prospect(attempt: Callable[[], Built], rewriter: Rewriter) -> str:
    """Whether `repair=True` would help. That takes a build only if the parser is content."""
    try:
        _until_taken(lambda: _parse(rewriter.graph), rewriter)
        if not rewriter.rewrites:
            _until_taken(attempt, rewriter)
    except BuildError as error:
        return str(error).rpartition("\n")[2]
    return "labkit has an exact repair for it: pass repair=True."


def _parse(model: ir.Model) -> None:
    with as_file(model) as file:
        Network(file)


def _with(error: BuildError, sentence: str) -> BuildError:
    error.args = (f"{error}\n{sentence}",)
    return error
