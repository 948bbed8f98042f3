"""The judge of fp16's range. It needs no run of its own, since the reference shows every value."""

from dataclasses import replace

import onnx_ir as ir

from labkit.check.problem.reference import Sample
from labkit.check.search.bench import Seen
from labkit.check.search.history import Overflows
from labkit.check.search.judges import Simulation
from labkit.graph.analysis import narrow_floats
from labkit.graph.lowering import heirs, in_fp32
from labkit.graph.precision.casts import FP16, narrow_nodes
from labkit.graph.precision.convert import always_fp32
from labkit.graph.precision.fragile import LARGEST, fragile_nodes
from labkit.graph.precision.overflow import Overflow, overflows
from labkit.graph.recipe import Recipe

# The mean of squares that overflow may just fit. It would not on slightly louder inputs.
HEADROOM = 4
# As a bound, infinity does what a huge number did.
_BOUNDS = {"Clip", "Max", "Min", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def judge_range(simulation: Simulation, recipe: Recipe) -> Overflows:
    bench, converts = simulation.bench, recipe.floats == "fp16"
    graph = bench.graph(recipe)
    in_fp16 = FP16 in narrow_floats(graph)
    stream, keep = bench.problem.stream, set[str]()
    if stream and recipe.floats != "fp32":
        keep = heirs(graph, stream.wide)
    if not (converts or in_fp16):
        return Overflows(recipe, frozenset(keep - in_fp32(graph, recipe)), [])
    seen, written = bench.loudest(recipe), narrow_nodes(graph)
    found = overflows(graph, seen, HEADROOM)
    # A graph that is already fp16 may overflow on purpose, as a mask does. The result tells.
    suffers = bool(found) and in_fp16 and not simulation(recipe.as_written())
    keep |= fragile_nodes(graph) if converts else set()
    spared, harmful = always_fp32(graph) | written | keep, []
    for overflow in found:
        names = {node.name or "" for node in overflow.nodes}
        at_risk = {node.name for node in overflow.nodes if not _harmless(node, seen)} - spared
        if suffers and names & written:
            keep |= names
            harmful.append(overflow)
        elif converts:
            keep |= names - written
            # A huge constant or input is a mask, and an fp32 model has every right to one.
            if at_risk and not (overflow.is_constant or overflow.origin.is_graph_input()):
                harmful.append(replace(overflow, converted=True))
    inputs = "generated inputs" if bench.problem.generated else "inputs"
    harmful = [_at_first_size(overflow, bench.samples, inputs) for overflow in harmful]
    return Overflows(recipe, frozenset(keep - in_fp32(graph, recipe)), harmful)


def _at_first_size(overflow: Overflow, samples: list[Sample], inputs: str) -> Overflow:
    """As it is on the inputs as they came, unless it takes another size to bring it out."""
    for sample in samples:
        own = sample.reference.seen.get(overflow.origin.name or "")
        if own and own.peak > LARGEST:
            return replace(overflow, peak=own.peak, inputs=f"{inputs}{sample.where}")
    return replace(overflow, inputs=inputs)


def _harmless(node: ir.Node, seen: Seen) -> bool:
    """Whether a huge value is only a bound here, or a choice that is never taken."""
    result = seen.get(node.outputs[0].name or "")
    passed_over = node.op_type == "Where" and result is not None and result.peak <= LARGEST
    return passed_over or node.op_type in _BOUNDS
