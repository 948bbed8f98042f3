"""The tests by which a bundle proves itself, on inputs that stand in for the user's.

Of a real input they keep its shape, whether it has negative values, and its size to a power of two.
Only a model that takes no such noise is given the input's mean and deviation.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from labkit.base.comparing import Tolerance
from labkit.base.records.bundle import ALARM, ENGINE
from labkit.check.problem.definition import LOUDEST, Problem
from labkit.check.problem.generated_inputs import SPREADS, generate_inputs
from labkit.check.problem.reference import Judged, Reference, Sample
from labkit.check.problem.scoring import MOST_EXCUSED
from labkit.check.problem.sizes import BETWEEN
from labkit.check.problem.tolerances import tolerance_of
from labkit.check.problem.workdir import Feeds
from labkit.check.search.history import Asked, History, Prepared
from labkit.check.search.judges import Judge
from labkit.check.search.loudness import MASKED
from labkit.check.search.stages import Stages
from labkit.errors import RunError, UsageError
from labkit.graph.analysis import fed_inputs
from labkit.graph.recipe import Recipe
from labkit.graph.straighten import steering_inputs

MOST_BYTES = 64 << 20  # For each test besides the first, and for all samples.


def stand_ins(
    problem: Problem, feeds: Feeds, recipe: Recipe, sizes: Collection[str]
) -> Iterator[Feeds]:
    """The likeliest to suit the model first. Noise, settings and what holds `sizes` stay."""
    kept = {*problem.noise, *problem.asked_values, *sizes, *steering_inputs(problem.model)}
    declared = [value for value in fed_inputs(problem.model.graph) if value.name not in kept]
    shapes = {name: array.shape for name, array in feeds.items()}
    ends = {bound.value: bound.ends[0] for bound in recipe.bounds if bound.kind == "loudness"}
    drawn = [generate_inputs(declared, shapes, spread) for spread in SPREADS]
    alike = {name: _like(feeds[name], drawn[0][name], drawn[1][name]) for name in drawn[0]}
    zeros = {name: np.zeros_like(a) for name, a in alike.items() if a.dtype.kind in "iu"}
    near = {name: _near(feeds[name], drawn[1][name]) for name in drawn[1]}
    clear = {name: feeds[name] for name in clear_masks(feeds) if name in alike}
    for made in (alike, *([alike | clear] if clear else []), *drawn, alike | zeros, near):
        for name in ends.keys() & made.keys():
            made[name] = np.asarray(
                made[name].clip(-ends[name] / 2, ends[name] / 2), made[name].dtype
            )
        yield feeds | made


def clear_masks(feeds: Feeds) -> list[str]:
    """Those that hide nothing, though they are long enough for a stand-in to hide something."""
    masks = (name for name, a in feeds.items() if "mask" in name and a.ndim and a.shape[-1] >= 4)
    return [name for name in masks if (feeds[name] == 1).all()]


def _like(real: np.ndarray, normal: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """One of two draws, which are the same for a mask, scaled to the real input."""
    if real.dtype.kind in "iu" and real.max(initial=0) > 1:
        end = 2 ** int(math.log2(int(real.max()) + 1))  # So each is in any table that they index.
        return np.random.default_rng(0).integers(end, size=real.shape, dtype=real.dtype)
    if real.dtype.kind != "f" or np.array_equal(normal, positive):
        return normal
    values = real[np.abs(real, dtype=float) < MASKED].astype(float)
    if not values.any():
        return normal
    signed = values.min() < 0
    size = math.sqrt(np.mean(values**2)) if signed else 2 * values.mean()
    return np.asarray((normal if signed else positive) * 2.0 ** round(math.log2(size)), real.dtype)


def _near(real: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Within a deviation of the mean. Of a few values, those two would tell too much."""
    if real.dtype.kind != "f" or real.size < 16:
        return positive
    return (real.mean(dtype=float) + real.std(dtype=float) * (2 * positive - 1)).astype(real.dtype)


@dataclass(frozen=True)
class SelfTest:
    feeds: Feeds
    outputs: Feeds
    between: Feeds
    """What a hybrid's parts hand each other."""
    tolerance: Tolerance


def self_tests(stages: Stages, history: History, *, real: bool) -> Iterator[SelfTest]:
    """At the inputs' sizes, and at the ends of the range unless they are large.

    Unless they are to be `real`, stand-ins take the place of the user's inputs.
    """
    recipe, engine = history.recipe, history.engine()
    judge: Judge = stages.gpu if stages.gpu and engine else stages.simulation
    graph, folder = judge.ready(recipe)
    prepared = history.last(Prepared)
    verified = {id(each.sample): each for each in engine.judged} if engine else {}
    for index, sample in enumerate(stages.bench.samples):
        size = sum(a.nbytes for a in (*sample.feeds.values(), *sample.reference.outputs.values()))
        wanted = sample.kind != BETWEEN and size <= MOST_BYTES and (real or sample.kind != LOUDEST)
        if index and not wanted:
            continue
        judged, place = verified.get(id(sample)), folder
        shapes = {name: sample.feeds[name].shape for name in stages.problem.profile}
        if prepared and prepared.plan and shapes in prepared.shapes:
            place = prepared.plan.parent
        tolerance = (
            judged.comparison.tolerance if judged else recipe.tolerance or tolerance_of(graph)
        )
        if not real:
            judged = _stand_in(stages, history, judge, sample, place, tolerance)
            sample, tolerance = judged.sample, judged.comparison.tolerance
        reference = judged.forced if judged and judged.forced else sample.reference
        outputs, between = reference.outputs, {}
        if stages.gpu and place and (reference.decisions or stages.problem.data_sized):
            values: Feeds = stages.gpu.call("run_engine", place, sample.feeds)
            outputs = reference.settled(values, tolerance)
            if stages.problem.data_sized and not (place / ENGINE).exists():
                between = {n: a for n, a in values.items() if n not in {*outputs, ALARM}}
        yield SelfTest(sample.feeds, outputs, between, tolerance)


def _stand_in(
    stages: Stages,
    history: History,
    judge: Judge,
    sample: Sample,
    folder: Path | None,
    tolerance: Tolerance,
) -> Judged:
    """It is held to what the shipped graph gives unrounded, so eight bits need no real data.

    Noise may lose more to rounding than real inputs do, so the tolerance rises to what it needs.
    """
    problem, recipe = stages.problem, history.recipe
    original = stages.bench.unrounded(recipe) if recipe.quantized else problem.model
    asked = history.last(Asked)
    sizes = asked.inquiry.profile.keys() - problem.profile.keys() if asked and asked.inquiry else ()
    for feeds in stand_ins(problem, sample.feeds, recipe, sizes):
        with suppress(RunError):
            own, limit = (
                Sample(feeds, Reference.of(original, feeds, stages.bench.workdir)),
                tolerance,
            )
            while not own.reference.with_nan:
                if judged := judge.hold(judge.ready(recipe)[0], folder, original, own, limit):
                    return judged
                wrong = [name for name, each in judged.comparison.outputs.items() if each.problem]
                if max(map(limit.of, wrong)) >= MOST_EXCUSED or judged.comparison.intermittent:
                    break
                limits = {name: limit.of(name) for name in own.reference.outputs}
                limit = limit.with_limits(limits | {name: 2 * limits[name] for name in wrong})
    raise UsageError(
        f"{problem.label} is right on your inputs, but not on any that labkit can make up, so its "
        "bundle has no test that leaves your data out. Pass --keep-samples to store your inputs."
    )
