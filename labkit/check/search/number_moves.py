"""The moves for a graph that runs, and gives wrong numbers.

Bisection finds where the error passes the tolerance. If it jumps there, and a change to that node
cures it, the node is at fault. Otherwise rounding has added up, and more has to be in fp32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from labkit.base.comparing import Comparison
from labkit.check.problem.reference import Judged, Reference, Sample, runnable
from labkit.check.problem.stream import recurrence
from labkit.check.search.bisection import Boundary, Layer, as_layers, crept, fewest, first, ranked
from labkit.check.search.history import ENGINE, REWRITTEN, Compared, Scored, Step
from labkit.check.search.judges import Judge
from labkit.check.search.loop import Case, is_another_fault
from labkit.graph.analysis import nodes_inside, variable_nodes, with_sources
from labkit.graph.precision.convert import fp32_nodes
from labkit.graph.precision.tf32 import is_product
from labkit.graph.recipe import Level, Recipe
from labkit.graph.rules.rule import Failure

CURE, WIDEN, REST_OUTSIDE = "cure a node", "widen the fewest nodes", "leave the rest outside"
AS_WRITTEN = "spell it as written"
MOST_CURES = 12
_STRETCHES, MOST_RANKED = 16, 64
_LIKE_TORCH, _WORST, MOST_LIKE_TORCH = 1.5, 4, 0.03
_CLEARLY = 1.02
_BROKEN = 0.3  # No rounding explains so much.
_WORTHWHILE = 0.8  # A change that leaves more of the error than this has missed its source.


def accept_by_metric(case: Case, fault: Compared) -> Iterator[Step]:
    """A wider nRMSE, where the user's own metric is met."""
    target, wrong = case.bench.problem.target, _wrong(fault)
    if target is None or wrong is None:
        return
    if wider := target.allowing(wrong, partial(case.judge.runner, case.recipe)):
        yield Step("accept what meets the metric", replace(case.recipe, tolerance=wider))


def accept_like_torch(case: Case, fault: Compared) -> Iterator[Step]:
    """An engine that is about as far off as torch's own `.half()` is as right as fp16 gets."""
    torch, wrong = case.bench.problem.torch, _wrong(fault)
    if not (torch and torch.twin and fault.what_ran == ENGINE and case.recipe.precision == "fp16"):
        return
    problem = case.bench.problem  # Noise and a selection differ in torch for other reasons.
    if wrong is None or wrong.comparison.intermittent or problem.noise or problem.data_sized:
        return
    found, reference = wrong.comparison, wrong.sample.reference
    try:
        halves = dict(zip(reference.outputs, torch.twin.in_half(wrong.sample.feeds), strict=True))
    except Exception:  # The user's own code, in a type that it may never have seen.
        return
    theirs = reference.judge(halves, found.tolerance).outputs
    limits = {name: found.tolerance.of(name) for name in found.outputs}
    for name in [name for name, each in found.outputs.items() if each.problem]:
        ours, half = found.outputs[name], theirs[name]
        allowed = max(limits[name], _LIKE_TORCH * (half.nrmse or 0))
        if ours.nrmse is not None and ours.nrmse <= allowed:
            # The worst single value varies far more between two right answers than nRMSE does.
            needed = _LIKE_TORCH * (ours.least_tolerance or 0)
            allowed = max(allowed, min(needed, _WORST * (half.least_tolerance or 0)))
        limits[name] = max(limits[name], min(allowed, MOST_LIKE_TORCH))
        reason = (
            f"On {name!r} torch's own .half() has an nRMSE of {half.nrmse or 0:.2g}, and the first "
            f"engine {ours.nrmse or 0:.2g}. Near torch's is as right as fp16 gets, so the "
            f"tolerance is {limits[name]:.2g}."
        )
    if any(limit > _CLEARLY * found.tolerance.of(name) for name, limit in limits.items()):
        wider = found.tolerance.with_limits(limits, reason)
        yield Step(
            "accept the error of torch's half", replace(case.recipe, tolerance=wider), partial=True
        )


def avoid_tf32(case: Case, fault: Compared) -> Iterator[Step]:
    """Beside 16 bits, fp32 was chosen for its digits. A broken engine is likely TF32's doing."""
    wrong = _wrong(fault)
    if wrong is not None and _is_broken(wrong) and case.recipe.floats != "fp32":
        recipe = _frozen(case, wrong)
        if names := _in_tf32(case, recipe):
            yield Step("avoid TF32", recipe.plus("exact", names))


def respell(case: Case, fault: Compared) -> Iterator[Step]:
    """Sums in fp32 cost almost nothing. And the plain spelling may be spared a wrong kernel."""
    recipe, wrong = case.recipe, _wrong(fault)
    if fault.what_ran != ENGINE or recipe.floats == "fp32":
        return
    if wrong is None or _is_broken(wrong):
        plain = recipe.plainly_spelled()
        after = case.judge(plain)
        if after or (after.failure is None and not _is_broken(after.judged[-1])):
            yield Step(AS_WRITTEN, plain, partial=True)
    elif step := with_fp32_sums(case.judge, recipe, wrong):
        yield step


def with_fp32_sums(judge: Judge, recipe: Recipe, before: Judged) -> Step | None:
    """If that brings this sample's error down."""
    trial = replace(recipe, fp32_sums=True)
    after = judge.on(trial, before.sample)
    if isinstance(after, Failure):
        return None
    # The worst single value moves by chance, so a lower nRMSE counts too.
    pairs = zip(after.comparison.outputs.values(), before.comparison.outputs.values(), strict=True)
    lower = [
        _CLEARLY * (new.nrmse or math.inf) < (old.nrmse or 0) for new, old in pairs if old.problem
    ]
    if _CLEARLY * _how_far(after) < _how_far(before) or (lower and all(lower)):
        return Step("sum in fp32", trial, partial=True)
    return None


def _is_broken(wrong: Judged) -> bool:
    return wrong.comparison.intermittent or _how_far(wrong) > _BROKEN


def widen_the_recurrence(case: Case, fault: Compared) -> Iterator[Step]:
    """Single calls are right, and a sequence drifts: rounding adds up in the state."""
    stream, wrong = case.bench.problem.stream, _wrong(fault)
    if stream and wrong is not None and stream.has(wrong.sample):
        names = recurrence(case.bench.graph(case.recipe), stream.links, through_products=True)
        recipe = _frozen(case, wrong).plus(case.judge.widest, names)
        yield Step("keep the recurrence in fp32", recipe)


def cure_the_node(case: Case, fault: Compared) -> Iterator[Step]:
    """The cheapest change to the node that makes the graph right up to it."""
    if fault.failure and fault.what_ran == ENGINE:
        yield from _cure_the_failure(case, fault)
    if (wrong := _wrong(fault)) is None:
        return
    case.bench.say(f"{fault.what_ran}: {wrong.comparison.problem}; finding where")
    boundary, cured = _boundary(case, wrong), _cures(case)
    node, after = boundary.node, boundary.trials[boundary.bad]
    if node is None or after is None or len(cured) >= MOST_CURES:
        return
    if crept(boundary) and not after.intermittent:
        return
    recipe, tf32 = _frozen(case, wrong), _in_tf32(case, case.recipe)
    yield from _cures_at(case, recipe, boundary, tf32 if tf32 & with_sources(node, 2) else set())


def _cure_the_failure(case: Case, fault: Compared) -> Iterator[Step]:
    """As for an engine that builds, and for which TensorRT can then make no context."""
    case.bench.say("the engine does not run; finding where")
    sample = case.judge.last_sample(fault)
    boundary = case.judge.bisect_failure(case.recipe, sample, _cured_upto(case, sample))
    if len(_cures(case)) < MOST_CURES:
        yield from _cures_at(case, case.recipe, boundary, set())
    yield from _rest_outside(case, case.recipe, boundary)


def _cures_at(
    case: Case, recipe: Recipe, boundary: Boundary[Any], tf32: set[str]
) -> Iterator[Step]:
    if (node := boundary.node) is None:
        return
    # A fault that comes back is taken to be in every such place, to spare a search for each.
    earlier = [_place(s.boundary.node) for s in _cures(case) if s.boundary and s.boundary.node]
    places, variable = [node], {each.name for each in boundary.nodes}
    if _place(node) in earlier or node.op_type == "TopK":  # Each layer has the same router.
        places = [each for each in boundary.nodes[boundary.good :] if _place(each) == _place(node)]
    changes: list[tuple[Level, set[str]]] = [("exact", tf32)] if tf32 else []
    changes += [
        (level, {name for each in places for name in with_sources(each, depth) if name in variable})
        for level, depth in case.judge.cures
    ]
    upto = boundary.bad if boundary.bad < len(boundary.nodes) else None
    for level, names in changes:
        if not case.bench.is_late():
            case.bench.say(f"trying {level} for {len(names)} node(s) at {node.name!r}")
            yield Step(CURE, recipe.plus(level, names), boundary=boundary, upto=upto)


def widen_in_order(case: Case, fault: Compared) -> Iterator[Step]:
    """The cheapest first. An early error grows the most, so then come the first nodes."""
    if (wrong := _wrong(fault)) is None:
        return
    boundary, recipe, judge = _boundary(case, wrong), _frozen(case, wrong), case.judge
    names = [node.name or "" for node in boundary.nodes]

    def error(trial: Recipe) -> float:
        found = judge.on(trial, wrong.sample)
        return math.inf if isinstance(found, Failure) else _how_far(found)

    left = _how_far(wrong)
    for level, nodes in _cheap_widenings(case, recipe, boundary):
        case.bench.say(f"trying {level} for {len(nodes)} of {len(names)} nodes")
        yield Step(WIDEN, trial := recipe.plus(level, nodes), boundary=boundary)
        if level == "exact" or error(trial) < _WORTHWHILE * left:
            recipe, left = trial, error(trial)

    def enough(layers: Sequence[Layer], count: int, also: Layer = ()) -> bool:
        nodes = first(layers, count).union(also)
        case.bench.say(f"trying {judge.widest} for {len(nodes)} of {len(names)} nodes")
        found = judge.on(recipe.plus(judge.widest, nodes), wrong.sample)
        if isinstance(found, Failure):
            return False
        if judge.what_ran == ENGINE:
            return bool(found) or is_another_fault(wrong, found)
        # An engine has more error than its simulation, so this leaves it room.
        roomy = (found.comparison.nrmse or 0) < found.comparison.tolerance.nrmse / 2
        return bool(found) and (roomy or count == len(layers))

    layers, is_late = as_layers(names, _STRETCHES), case.bench.is_late
    # A simulation is cheap, so it starts from fewer nodes than bisection has shown to be needed.
    start = _count_of(layers, boundary.bad if judge.what_ran == ENGINE else boundary.bad // 4)
    if judge.what_ran == ENGINE and not is_late() and not enough(layers, start):
        after = error(recipe.plus(judge.widest, first(layers, start)))
        if after > _WORTHWHILE * left:  # The first nodes are not where the error comes from.
            layers, start = layers[::-1], _count_of(layers, len(names) - boundary.good)
    if (count := fewest(partial(enough, layers), start, len(layers), is_late, least=1)) is None:
        return
    last, fewer = layers[count - 1], None
    if count > 2 and not is_late():  # The last may be needed for an error of its own.
        fewer = fewest(partial(enough, layers, also=last), count - 2, count - 2, is_late, least=1)
    nodes = first(layers, fewer or count).union(last)
    yield Step(WIDEN, recipe.plus(judge.widest, nodes), boundary=boundary)


def leave_the_rest_outside(case: Case, fault: Compared) -> Iterator[Step]:
    """The best that is known: what is right so far, and the rest in torch."""
    if (wrong := _wrong(fault)) is not None and fault.what_ran == ENGINE:
        yield from _rest_outside(case, _frozen(case, wrong), _boundary(case, wrong))


def _rest_outside(case: Case, recipe: Recipe, boundary: Boundary[Any]) -> Iterator[Step]:
    for count in dict.fromkeys((boundary.good, boundary.good // 2, 0)):
        case.bench.say(f"trying all after the first {count} nodes outside TensorRT")
        rest = [node.name for node in boundary.nodes[count:]]
        yield Step(REST_OUTSIDE, recipe.plus("outside", rest), boundary=boundary)


def as_for_a_single_run(case: Case, missed: Scored) -> Iterator[Step]:
    """The worst of the samples gets the moves that cost nothing, as the first one did."""
    problem, target = case.bench.problem, case.bench.problem.target
    worst = next(score for score in missed.scores if score.problem)
    if not target or target.has_original or worst.worst_sample not in target.data.names:
        return
    feeds = target.feeds(target.data.names.index(worst.worst_sample))
    sample = Sample(feeds, Reference.of(problem.model, feeds, problem.workdir))
    judged = case.judge.on(case.recipe, sample)
    if isinstance(judged, Judged) and not judged and not case.recipe.quantized:
        fault = Compared(case.recipe, case.judge.what_ran, [judged])
        yield from () if target.chosen else accept_like_torch(case, fault)
        yield from respell(case, fault)


def widen_by_harm(case: Case, missed: Scored) -> Iterator[Step]:
    """For a metric that is missed: fp32 for the layers whose rounding does the most harm."""
    recipe, bench = case.recipe, case.bench
    names = [node.name or "" for node in variable_nodes(bench.graph(recipe))]
    level: Level = "fp32" if recipe.floats == "bf16" else "exact"

    def alone(layer: Layer) -> ir.Model:
        others = recipe.plus("fp32", set(names) - set(layer))
        return runnable(case.simulation.ready(others)[0], rounding=True)

    step = fewest_by_harm(case, names, partial(recipe.plus, level), alone, start=1)
    if step.simulated:
        yield step


def fewest_by_harm(
    case: Case,
    names: Sequence[str],
    without: Callable[[set[str]], Recipe],
    alone: Callable[[Layer], ir.Model],
    start: int,
    *,
    rank: bool = True,
) -> Step:
    """`without` keeps these nodes from the narrow type, and `alone` narrows one layer only.

    The step has `simulated` only if some number of layers is seen to meet the metric. Unless
    it has to `rank` the layers, it first tries with none.
    """
    bench, target = case.bench, case.bench.problem.target
    assert target is not None
    if not rank and all(s.has_margin for s in case.judge.score(without(set())).scores):
        return Step(WIDEN, without(set()))
    bench.say(f"ranking {min(len(names), MOST_RANKED)} layers by their harm")
    halfway = bench.seconds_left / 2
    harms = ranked(
        as_layers(names, MOST_RANKED),
        lambda layer: target.harm(bench.workdir.runner(alone(layer))),
        lambda: bench.seconds_left <= halfway,
    )
    layers = list(harms)

    def least(judge: Judge, start: int, *, margin: bool) -> int | None:
        def enough(count: int) -> bool:
            scored = judge.score(without(first(layers, count)))
            bench.say(f"{judge.what_ran}, {count} layers wider: {'met' if scored else 'missed'}")
            return all(score.has_margin for score in scored.scores) if margin else bool(scored)

        return fewest(enough, start, len(layers), bench.is_late)

    # The first count that passes is often a lucky one, so a margin is sought for other inputs.
    count = least(case.simulation, start, margin=True)
    if count in (None, len(layers)):
        count = least(case.simulation, start, margin=False)
    if count is not None and case.judge is not case.simulation:  # An engine has the last word.
        count = least(case.judge, count, margin=False)
    recipe = without(first(layers, len(layers) if count is None else count))
    simulated = None if count is None else case.simulation.score(recipe)
    return Step(WIDEN, recipe, harms=harms, simulated=simulated, late=bench.is_late())


def _wrong(fault: Compared) -> Judged | None:
    """None where no change of precision can help."""
    return None if fault.failure or fault.what_ran == REWRITTEN else fault.judged[-1]


def _how_far(judged: Judged) -> float:
    """The least tolerance that it would pass."""
    errors = [each.least_tolerance for each in judged.comparison.outputs.values()]
    return max(math.inf if error is None else error for error in errors)


def _frozen(case: Case, wrong: Judged) -> Recipe:
    """More fp32 must not raise the bar."""
    return replace(case.recipe, tolerance=wrong.comparison.tolerance)


def _cures(case: Case) -> list[Step]:
    steps = (step for step in case.history.all(Step) if step.move == CURE)
    return [s for s in steps if getattr(s.fault, "what_ran", None) == case.judge.what_ran]


def _boundary(case: Case, wrong: Judged) -> Boundary[Comparison]:
    return case.judge.bisect(case.recipe, wrong, _cured_upto(case, wrong.sample))


def _cured_upto(case: Case, sample: Sample) -> int:
    """After a cure on this sample, a bisection goes on from the node that was cured."""
    last = case.history.last(Step)
    if last and isinstance(last.fault, Compared) and last.fault.what_ran == case.judge.what_ran:
        return (last.upto or 0) if case.judge.last_sample(last.fault) is sample else 0
    return 0


def _place(node: ir.Node) -> tuple[str, list[str]]:
    return node.op_type, sorted(each.op_type for each in node.predecessors())


def _count_of(layers: Sequence[Layer], nodes: int) -> int:
    return min(len(layers), max(1, round(nodes / len(layers[0]))))


def _cheap_widenings(
    case: Case, recipe: Recipe, boundary: Boundary[Comparison]
) -> Iterator[tuple[Level, set[str]]]:
    if case.judge.what_ran != ENGINE or case.bench.is_late():
        return
    if tf32 := _in_tf32(case, recipe):
        yield "exact", tf32
    if recipe.floats != "fp32" and not case.bench.is_late():
        yield "fp32", {node.name or "" for node in boundary.nodes if not is_product(node)}


def _in_tf32(case: Case, recipe: Recipe) -> set[str]:
    """The products that are meant to be in fp32, which an engine computes in TF32."""
    if case.judge.what_ran != ENGINE:
        return set()
    graph = case.bench.graph(recipe)
    products = {
        n.name or "" for n in nodes_inside(graph) if n.graph is graph.graph and is_product(n)
    }
    return (products & set(fp32_nodes(case.bench.lowered(recipe)))) - recipe.exact
