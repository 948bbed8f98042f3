"""How loud each input may get, before a value inside passes what its type can hold."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from labkit.base.records.bundle import CACHE
from labkit.check.problem.generated_inputs import readers_of
from labkit.check.problem.reference import runnable
from labkit.check.problem.workdir import Feeds
from labkit.check.search.bench import Bench, Seen
from labkit.check.search.history import Step
from labkit.check.search.overflows import HEADROOM
from labkit.errors import RunError
from labkit.graph.activation_ranges import finite_peak
from labkit.graph.analysis import fed_inputs, values_of
from labkit.graph.guards import index_bounds
from labkit.graph.precision.casts import FP16
from labkit.graph.precision.convert import float_type
from labkit.graph.precision.fragile import LARGEST
from labkit.graph.recipe import STRAIGHTENING, Bound, Recipe
from labkit.graph.subgraphs import ending_in

_MOST_PROBES, _LEAST_ROOM = 6, 2
MASKED = 1e8  # An input with values past this is a mask, which stands for infinity.
Capacities = dict[str, float]


def guard(bench: Bench, recipe: Recipe) -> Step:
    """Have the graph test its indices, its settings and the size of its floats, at each run."""
    problem, recipe = bench.problem, replace(recipe, bounds=())
    straight = [i for i, each in enumerate(recipe.rewrites, 1) if each.means == STRAIGHTENING]
    source = bench.graph(replace(recipe, rewrites=recipe.rewrites[: max(straight, default=0)]))
    bounds = [*index_bounds(source, from_torch=problem.torch is not None)]
    for value in source.graph.inputs:
        if value.name in bench.settings and not value.uses():  # A constant has taken its place.
            ends = bench.settings[value.name].astype(float).ravel().tolist()
            bounds.append(Bound("setting", value.name, True, tuple(ends)))
    if bench.samples:
        bounds += _loudness_bounds(bench, recipe)
    return Step("guard", replace(recipe, bounds=tuple(dict.fromkeys(bounds))))


def _loudness_bounds(bench: Bench, recipe: Recipe) -> Iterator[Bound]:
    graph, loudest = bench.graph(recipe), bench.loudest(recipe)
    if not (capacities := _capacities(bench, recipe, graph, loudest)):
        return
    # The sample that comes nearest to an overflow, and only the nodes that lead to one.
    pairs = zip(bench.samples, bench.activations(recipe), strict=True)
    sample, seen = max(pairs, key=lambda pair: _fullest(pair[1], capacities))
    made = (value for node in graph.graph for value in node.outputs)
    values = [value for value in (*graph.graph.inputs, *made) if value.name in capacities]
    last = [v for v in values if not any(n.outputs[0].name in capacities for n in v.consumers())]
    peaks = {value.name or "": _peak(value, loudest) for value in fed_inputs(graph.graph)}
    probe = runnable(ending_in(graph, last))
    for name, peak in peaks.items():
        array = sample.feeds[name]
        if peak is None or peak > MASKED or name in bench.problem.noise:
            continue
        if not (array.size and np.isfinite(array).all()):
            continue
        if not array.any():
            array = np.random.default_rng(0).uniform(-1, 1, array.shape)
        if room := _room(bench, probe, sample.feeds | {name: array}, name, seen, capacities):
            # Other inputs of the same size may sum to more, so part of the room is left unused.
            end = max(room / HEADROOM, math.sqrt(room)) * finite_peak(array)
            if array.dtype.kind == "f" and end > _LEAST_ROOM * peak:
                excess = _excess_of_one_sign(bench, probe, sample.feeds, name, end, capacities)
                end = max(end / excess, _LEAST_ROOM * peak)
            yield Bound("loudness", name, True, (float(f"{max(end, 1.1 * peak):.2g}"),))


def _peak(value: ir.Value, loudest: Seen) -> float | None:
    """Of an input that can be loud: a float, or whole numbers that become floats, as pixels do."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    extended = all(n.op_type == "Concat" and n.outputs[0].is_graph_output() for n in readers)
    if extended or (value.name or "").startswith(CACHE):
        return None  # A cache holds what the graph itself gave, and is long to read.
    if value.dtype is not None and value.dtype.is_floating_point():
        return loudest[value.name or ""].peak
    casts = (loudest.get(node.outputs[0].name or "") for node in readers_of(value, ("Cast",), 0))
    return max((each.peak for each in casts if each and each.peak > 1), default=None)


def _capacities(bench: Bench, recipe: Recipe, graph: ir.Model, loudest: Seen) -> Capacities:
    """What each value may reach. Eight bits cut off all that is past their calibration."""
    halved = {node.name for node in bench.lowered(recipe).graph if float_type(node) == FP16}
    found: Capacities = {}
    for node in graph.graph:
        for name in (value.name or "" for value in values_of(node) if node.name in halved):
            if name in loudest and loudest[name].peak < LARGEST:
                found.setdefault(name, LARGEST)
        if node.name in recipe.quantized and recipe.ranges.limits:
            for name in (value.name or "" for value in node.inputs[:2] if value):
                if name in loudest and loudest[name].peak:
                    found[name] = min(HEADROOM * loudest[name].peak, LARGEST)
    return found


def _fullest(seen: Seen, capacities: Capacities) -> float:
    return max((seen[n].peak / most for n, most in capacities.items() if n in seen), default=0)


def _excess_of_one_sign(
    bench: Bench, probe: ir.Model, feeds: Feeds, name: str, end: float, capacities: Capacities
) -> float:
    """By what factor an input up to `end` overflows if its values add up, and do not cancel."""
    excess = 1.0
    values = np.random.default_rng(0).uniform(end / 2, end, feeds[name].shape)
    for signed in (values, -values):
        with suppress(RunError):
            seen = bench.workdir.run(probe, feeds | {name: signed}).seen
            excess = max(excess, 1.5 * _fullest(seen, capacities))  # For values nearer to `end`.
    return excess


def _room(
    bench: Bench, probe: ir.Model, feeds: Feeds, name: str, before: Seen, capacities: Capacities
) -> float | None:
    """By what the input can be multiplied. None if no value that could overflow follows it."""
    array, peak = feeds[name], finite_peak(feeds[name])
    factor, whole = HEADROOM * max(LARGEST / peak, 256), array.dtype.kind in "iu"
    if whole:
        factor = min(factor, np.iinfo(array.dtype).max / peak)
    for attempt in range(_MOST_PROBES):
        try:
            after = bench.workdir.run(probe, feeds | {name: array.astype(float) * factor}).seen
        except RunError:  # As when it is made an index.
            factor = math.sqrt(factor)
            continue
        peaks = {
            n: (before[n].peak, after[n].peak) for n in capacities if n in before and n in after
        }
        # Each value is taken to grow as a power of the factor. After a miss, the aim is lower.
        powers = [
            math.log(capacities[n] / 2**attempt / max(old, 1e-6)) / math.log(new / max(old, 1e-6))
            for n, (old, new) in peaks.items()
            if new > 1.1 * capacities[n]
        ]
        if any(after[n].has_nan for n in peaks):
            powers.append(0.5)
        if not powers:
            grows = any(new > 2 * old for old, new in peaks.values())
            return factor if attempt or (grows and not whole) else None
        factor **= max(0, min(powers))
    return 1.0
