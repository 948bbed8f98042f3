"""The rows of check.json, from a history: comparisons, metrics, layers and times."""

from collections.abc import Mapping

from labkit.base.comparing import Comparison, worst
from labkit.base.records.stored import Row
from labkit.check.problem.findings import module_of
from labkit.check.problem.reference import Judged
from labkit.check.problem.scoring import score_rows
from labkit.check.search.bench import Bench
from labkit.check.search.history import (
    ENGINE,
    Asked,
    Compared,
    Evidence,
    History,
    Overflows,
    Scored,
    Step,
    Timed,
)
from labkit.check.search.judges import Judge
from labkit.check.search.number_moves import WIDEN
from labkit.engine.measure.timings import Clock, Stats
from labkit.graph.analysis import variable_nodes
from labkit.graph.precision.arithmetic import share_of
from labkit.graph.recipe import Recipe


def compared_in(history: History) -> list[Compared]:
    """The latest of each kind."""
    latest = {each.what_ran: each for each in history.all(Compared) if each.judged}
    if history.engine() is None:
        latest.pop(ENGINE, None)
    return list(latest.values())


def comparison_rows(compared: list[Compared]) -> list[Row]:
    """For the inputs, for each end of the range, and for the worst between."""
    found: dict[str, list[Comparison]] = {}
    for each in compared:
        for judged in each.judged:
            found.setdefault(judged.sample.label(each.what_ran), []).append(judged.comparison)
    return [
        {"name": name, "output": output, "nrmse": one.nrmse, "max_error": one.max_error}
        | {"tolerance": comparison.tolerance.of(output), "problem": one.problem}
        for name, comparison in zip(found, map(worst, found.values()), strict=True)
        for output, one in comparison.outputs.items()
        if one.problem or one.low is not None  # An empty output has not been compared.
    ]


def trial_rows(judge: Judge, recipe: Recipe, whole: Judged) -> list[Row]:
    """Each prefix that bisection tries: only the whole graph, if that is right."""
    nodes = variable_nodes(judge.bench.graph(recipe))
    boundary = None if whole else judge.bisect(recipe, whole)
    trials = boundary.trials if boundary else {len(nodes): whole.comparison}
    return [
        {"nodes": count, "last": nodes[count - 1].name, "nrmse": found.nrmse}
        | {"passed": found.passed, "first_wrong": boundary is not None and count == boundary.bad}
        for count, found in trials.items()
        if found is not None
    ]


def metric_rows(history: History, applied: str) -> list[Row]:
    """`applied` is the precision of the floats."""
    rows: dict[str, list[Row]] = {}
    for event in history.events:
        if isinstance(event, Step) and event.harms and event.move == WIDEN:
            applied = f"{applied.removesuffix(' and fp32')} and fp32"
        scored = event.simulated if isinstance(event, Step) else event
        if not isinstance(scored, Scored):
            continue
        name = "the model as it is" if scored.recipe is None else applied
        if scored.recipe and scored.recipe.quantized:
            name = f"{scored.recipe.precision} and fp16"
        name += ", engine" if scored.on_engine else ", CPU"
        rows.pop(name, None)
        rows[name] = score_rows(name, scored.scores)
    return [row for each in rows.values() for row in each]


def layer_rows(history: History, bench: Bench) -> list[Row]:
    """By their harm, from the last step that ranked them."""
    if not (steps := [step for step in history.all(Step) if step.harms]):
        return []
    step, recipe = steps[-1], steps[-1].recipe
    graph, seen = bench.graph(recipe), bench.activations(recipe)[0]
    nodes = {node.name: node for node in graph.graph}
    wide = recipe.fp32 | recipe.exact if step.move == WIDEN else nodes.keys() - recipe.quantized
    return [
        {"nodes": list(layer), "harm": harm, "share": share_of(graph, layer, seen)}
        | {"module": module_of(nodes[layer[0]]), "left_out": layer[0] in wide}
        for layer, harm in step.harms.items()
    ]


def move_rows(history: History) -> list[Row]:
    """The recipe as it grew. A rewrite is given by its name, and a level by its nodes."""
    rows, before = [], Recipe(history.recipe.precision, needless=history.recipe.needless).as_dict()
    for step in history.all(Step):
        after, adds = step.recipe.as_dict(), {}
        for part, items in after.items():
            if isinstance(items, list | tuple) and items != before.get(part):
                new = [item for item in items if item not in before.get(part, ())]
                adds[part] = [_in_a_word(item) for item in new]
        rows.append({"move": step.move, "evidence": _evidence(step.fault), "adds": adds})
        before = after
    return [row for row in rows if row["adds"] or row["evidence"]]


def _in_a_word(item: object) -> str:
    return str(item.get("means", item.get("value")) if isinstance(item, dict) else item)


def _evidence(fault: Evidence | None) -> str | None:
    match fault:
        case Asked(findings=findings):
            return f"TensorRT: {', '.join(dict.fromkeys(f.code for f in findings)) or 'refused'}"
        case Overflows(nodes=nodes):
            return f"fp16 cannot hold the values of {len(nodes)} node(s)"
        case Compared(what_ran=what_ran, judged=[*_, wrong]):
            return f"{what_ran}: {wrong.comparison.problem}"
        case Scored(scores=scores):
            return next((score.problem for score in scores if score.problem), None)
    return None


def timing_rows(timed: Timed, gpu: str) -> list[Row]:
    """Each engine's row has its speed-up over the fastest of the others."""
    entries = timed.timings.contenders.items()
    rows = [_timing(name, gpu, each.clocks, each.objection) for name, each in entries]
    rows += [_timing(name, gpu, reason=reason) for name, reason in timed.absent.items()]
    if timed.onnx_runtime:
        times, on_cpu, count = timed.onnx_runtime
        device = f"{gpu}, with {on_cpu} of {count} nodes on the CPU" if on_cpu else gpu
        reason = "in fp32, from NumPy arrays, and timed end to end only"
        clocks: dict[Clock, Stats] = {"end_to_end": Stats.of(times)}
        rows.append(_timing("ONNX Runtime", "CPU" if on_cpu == count else device, clocks, reason))
    ran = [row for row in rows if row["end_to_end_ms"]]
    ms = {row["name"]: row["end_to_end_ms"] for row in ran}
    if timed.timings.warnings:  # A median then measures the disturbance.
        ms |= {name: x.clocks["end_to_end"].least for name, x in entries if name in ms and x.clocks}
    if others := [name for name in ms if not name.startswith(ENGINE)]:
        best = min(others, key=ms.__getitem__)
        for row in (row for row in ran if row["name"] not in others):
            row.update(speedup=ms[best] / ms[row["name"]], over=best)
    return rows


def fastest_engine(rows: list[Row]) -> Row | None:
    engines = (row for row in rows if row["name"].startswith(ENGINE) and row["gpu_ms"])
    return min(engines, key=lambda row: row["gpu_ms"], default=None)


def _timing(
    name: str, device: str, clocks: Mapping[Clock, Stats] = {}, reason: str | None = None
) -> Row:
    row: Row = {"name": name, "device": device}
    for clock in ("gpu", "end_to_end"):
        stats = clocks.get(clock)
        row |= {f"{clock}_ms": stats and stats.median, f"{clock}_spread_ms": stats and stats.spread}
    return row | {"speedup": None, "over": None, "reason": reason}
