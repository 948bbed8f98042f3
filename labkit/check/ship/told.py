"""The findings of a history: for each step and for what is left, the rule that explains it."""

from dataclasses import replace

from labkit.base.comparing import Comparison
from labkit.base.records.check import Finding
from labkit.check.problem.findings import Outcome, findings_of
from labkit.check.search.bench import Bench
from labkit.check.search.bisection import Boundary, crept
from labkit.check.search.history import ENGINE, Asked, Compared, History, Overflows, Scored, Step
from labkit.check.search.number_moves import CURE, WIDEN
from labkit.graph.analysis import coarsest_arithmetic, with_sources
from labkit.graph.rules.rule import Difference


def findings_in(history: History, bench: Bench, applied: str) -> list[Finding]:
    """Besides those of the model as it came. `applied` is the precision of its floats."""
    steps, told = list(history.all(Step)), Outcome()
    if history.stuck is not None:
        steps.append(Step("", history.recipe, history.stuck))
    for step in steps:
        fault = step.fault
        if isinstance(fault, Overflows) and not fault.recipe.rewrites:
            for overflow in fault.harmful:
                told.findings += findings_of("overflow", overflow, next(iter(overflow.nodes)))
        elif isinstance(fault, Asked) and fault.recipe != fault.recipe.as_written():
            told.findings += [_when_converted(f, bench, step) for f in fault.findings]
        elif isinstance(fault, Compared) and fault.what_ran == ENGINE:
            _tell_of_the_engine(told, fault, step, applied)
        elif isinstance(fault, Compared) and not (fault.recipe.rewrites or fault.failure):
            _tell_of_rounding(told, fault, step, bench)
        elif isinstance(fault, Scored):
            told.findings += _missed(fault, step, bench, applied)
    return told.findings


def _when_converted(found: Finding, bench: Bench, step: Step) -> Finding:
    if found.node not in step.recipe.fp32 or not step.move:
        return found
    nodes, precision = bench.graph(step.recipe).graph.all_nodes(), step.recipe.floats
    what = next((f"this {node.op_type}" for node in nodes if node.name == found.node), "it")
    return replace(
        found,
        message=f"TensorRT builds {what} in fp32, and not in {precision}.",
        fix=f"Let this node stay in fp32, with the rest in {precision}.",
    )


def _tell_of_rounding(told: Outcome, fault: Compared, step: Step, bench: Bench) -> None:
    if step.move and not step.boundary:  # The metric has excused it.
        return
    wrong, node = fault.judged[-1], step.boundary.node if step.boundary else None
    # A loss beside a node that is already kept is the same one, moving on.
    moves_on = node is None or not fault.recipe.fp32.isdisjoint(with_sources(node, 1))
    if not (told.findings and moves_on) and all(f.node != node.name for f in told.findings if node):
        kind = coarsest_arithmetic(bench.problem.model) or fault.recipe.floats
        growth = _growth(step.boundary) if step.boundary else ""
        loss = Difference(wrong.comparison.problem, node, kind, wrong.sample.where, growth)
        told.findings += findings_of("rounded graph", loss, node)


def _tell_of_the_engine(told: Outcome, fault: Compared, step: Step, applied: str) -> None:
    if fault.failure:
        node = step.boundary.node if step.boundary and not step.late else None
        told.add_once(findings_of("failure", fault.failure, node))
        return
    wrong, boundary = fault.judged[-1], step.boundary
    difference = Difference(wrong.comparison.problem, where=wrong.sample.where)
    if boundary is None:
        told.add_once([] if step.move else findings_of("engine", difference, None))
        return
    node = None if step.late and step.move != WIDEN else boundary.node
    difference = replace(difference, node=node, growth=_growth(boundary))
    if step.move == WIDEN or (step.move != CURE and crept(boundary)):
        precision = "TF32" if applied == "fp32" else applied
        loss = replace(difference, precision=precision, where=f" in the engine{difference.where}")
        told.add_once(findings_of("rounded graph", loss, node))
    elif all(found.node != (node and node.name) for found in told.findings):
        told.findings += findings_of("engine", difference, node)


def _missed(fault: Scored, step: Step, bench: Bench, applied: str) -> list[Finding]:
    missed = next((score for score in fault.scores if score.problem), fault.scores[0])
    where, node, more = "Against the reference", None, []
    if fault.recipe:
        where = f"In {fault.recipe.precision if fault.recipe.quantized else applied}"
    if missed.samples > 1 and not missed.fault:
        more.append(f"The worst sample is {missed.worst_sample}.")
    if step.move == WIDEN:
        name = next(iter(step.harms))[0]
        node = next(node for node in bench.graph(step.recipe).graph if node.name == name)
        more.append(f"This {node.op_type} does the most harm.")
    difference = Difference(missed.problem, node, where=where, growth=" ".join(more))
    return findings_of("metric", difference, node)


def _growth(boundary: Boundary[Comparison]) -> str:
    """How the error stands on either side of the node."""
    before, after = boundary.trials.get(boundary.good), boundary.trials[boundary.bad]
    assert after is not None
    said = f"After it, {after.problem}.{boundary.doubt}"
    if before is not None:
        said = f"Before it, nRMSE is {before.nrmse or 0:.2g}. {said}"
    if crept(boundary):
        said += " So small errors add up, and this node is only where they become too many."
    return said
