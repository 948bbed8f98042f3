"""What is wrong with the model as it came. The search that follows only has to put it right."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.check.problem.definition import Problem
from labkit.check.problem.findings import Outcome, findings_of
from labkit.check.problem.original import Original
from labkit.check.search.history import Asked
from labkit.check.search.judges import Simulation
from labkit.errors import RunError
from labkit.graph.analysis import constant, variable_nodes
from labkit.graph.precision.casts import FP32, HALVES, cast_before
from labkit.graph.precision.convert import position_inputs
from labkit.graph.rules.plugins import PLUGIN_OPERATOR
from labkit.graph.rules.registry import explain
from labkit.graph.rules.rule import Difference, Stage

FP64 = ir.DataType.DOUBLE
Places = list[tuple[ir.Node, ir.Value]]
Finder = Callable[[ir.Model], Places]


def as_written(model: ir.Model, original: Original, asked: Asked) -> Outcome:
    """The model's own faults and TensorRT's, in the graph's order and with one for each node."""
    nodes = list(model.graph.all_nodes())
    found = Outcome(notes=original.notes, gaps=original.gaps)
    own = [each for node in nodes for each in findings_of("graph", node, node)]
    if not PLUGIN_OPERATOR.nodes_in(model):  # They were spelled out for the reference.
        plugins = PLUGIN_OPERATOR.nodes_in(original.problem.as_read)
        own += [each for node in plugins for each in findings_of("refusal", node, node)]
    for findings in (own, asked.findings, original.findings):
        explained = {each.node for each in found.findings if each.node}
        found.findings += [each for each in findings if each.node not in explained]
    if asked.inquiry:
        found.add_once(asked.inquiry.inconsistencies())
    order = {node.name: index for index, node in enumerate(nodes)}
    found.findings.sort(key=lambda each: order.get(each.node, -1))
    return found


def has_known_traps(problem: Problem) -> bool:
    """Whether some TensorRT would refuse a node, which is best told of the graph as written."""
    nodes = list(problem.model.graph.all_nodes())
    stages: tuple[Stage, ...] = ("graph", "refusal", "miscomputed")
    return problem.data_sized or any(explain(s, node) for s in stages for node in nodes)


def lost_digits(simulation: Simulation, precision: str) -> Outcome:
    """Whether the result needs the digits of its fp64 values, or of its coordinates."""
    found, model = Outcome(), simulation.problem.model
    if doubles := _doubles(model):
        found.notes.append(
            f"The graph has fp64 inside, first at node {doubles[0][0].name!r}. TensorRT has no "
            "fp64, and runs it as fp32."
        )
    trials: list[tuple[Stage, Finder, ir.DataType]] = [("fp64", _doubles, FP32)]
    if precision in HALVES:  # labkit never rounds coordinates, but another converter may.
        trials.append(("rounded positions", _positions, HALVES[precision]))
    samples = simulation.bench.samples
    for stage, find, dtype in trials:
        if not find(model):
            continue
        graph = model.clone()
        places = find(graph)
        _round(graph, places, dtype)
        try:
            judged = (simulation.hold(graph, None, model, sample, None) for sample in samples)
            wrong = next((each for each in judged if not each), None)
        except RunError as error:
            found.gaps.append(f"Simulated rounding: {error}")
            continue
        if wrong is not None:
            node = places[0][0]
            loss = Difference(wrong.comparison.problem, node, precision, wrong.sample.where)
            found.findings += findings_of(stage, loss, node)
    return found


def _doubles(model: ir.Model) -> Places:
    reading = ((node, value) for node in model.graph.all_nodes() for value in node.inputs)
    return [(node, value) for node, value in reading if value and value.type == ir.TensorType(FP64)]


def _positions(model: ir.Model) -> Places:
    fixed = set(model.graph) - set(variable_nodes(model))  # Arithmetic on sizes, for one.
    return [
        (node, value)
        for node in model.graph.all_nodes()
        for value in position_inputs(node)
        if node.op_type == "GridSample"
        or (constant(value) is None and value.producer() not in fixed)
    ]


def _round(model: ir.Model, places: Places, dtype: ir.DataType) -> None:
    """Have each of these nodes read its value rounded to that type."""
    for node, value in places:
        back = cast_before(node, cast_before(node, value, dtype), value.dtype or FP32)
        node.replace_input_with(node.inputs.index(value), back)
    passes.NameFixPass()(model)
