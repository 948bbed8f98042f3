"""The few shapes of a range that are ready when a bundle is loaded, and one engine for them all.

A profile of one shape can be twice as fast as a range, and an engine's profiles share its weights.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from labkit.base.records.bundle import ENGINE, FreeAxis
from labkit.base.shapes import Shape
from labkit.check.problem.definition import Problem
from labkit.check.problem.reference import Reference, Sample
from labkit.check.search.history import History, Prepared
from labkit.check.search.judges import Gpu
from labkit.check.search.padding import distinct, varying_axes
from labkit.engine.inquiry import build_static
from labkit.errors import LabkitError, RunError
from labkit.graph.analysis import without_provenance
from labkit.graph.recipe import Recipe

Shapes = dict[str, Shape]
MOST_PLAN_BYTES = 768 << 20  # It is a second copy of the weights.
# Each shape takes seconds to build and to compile, so it has to shorten the mean call by 4%.
_MOST_SHAPES, _WORTHWHILE, _MOST_CALLS, _RUNGS = 8, 0.96, 128, 12


def with_prepared_shapes(
    problem: Problem, axes: list[FreeAxis], gpu: Gpu | None, history: History
) -> History:
    """Calls may be padded along `axes`. Only a GPU can time the shapes, to choose some."""
    prepared, recipe = Prepared(axes, problem.prepared), history.recipe
    if gpu and (compared := history.engine()) and compared.judged and varying_axes(problem):
        wanted = problem.prepared
        with suppress(LabkitError):  # No CUDA graph can hold it.
            wanted = wanted or choose(problem, axes, _cost(gpu, recipe))
        samples = [sample for shapes in wanted if (sample := _sample_at(gpu, shapes))]
        shapes = [{name: each.feeds[name].shape for name in problem.profile} for each in samples]
        prepared = Prepared(axes, shapes)
        if samples and not gpu.bench.is_late():
            recipe = replace(recipe, tolerance=compared.judged[0].comparison.tolerance)
            prepared = _with_static_engine(gpu, recipe, samples, prepared)
    return history.then(prepared)


def choose(
    problem: Problem, axes: Sequence[FreeAxis], cost: Callable[[Shapes], float]
) -> list[Shapes]:
    """The largest, opt, and then one by one the shape that shortens the likely calls most."""
    least, best, most = ({n: x[end] for n, x in problem.profile.items()} for end in range(3))
    if not axes:
        return distinct([best, least, most])

    def at(sizes: Sequence[int]) -> Shapes:
        shapes = best
        for axis, size in zip(axes, sizes, strict=True):
            shapes = axis.resized(shapes, size)
        return shapes

    def sizes_of(shapes: Shapes) -> tuple[int, ...]:
        return tuple(max(1, axis.size_in(shapes)) for axis in axes)

    rungs = [
        np.unique(np.geomspace(low, high, _RUNGS).round().astype(int)).tolist()
        for low, high in zip(sizes_of(least), sizes_of(most), strict=True)
    ]
    # Half the calls are taken to be like the samples, and half to be anywhere in the range.
    anywhere = list(itertools.product(*rungs))
    seen = [sizes_of(shapes) for shapes in _sample_shapes(problem)]
    calls = np.array(anywhere + seen)
    weights = [1 / len(anywhere)] * len(anywhere) + [1 / len(seen) for _ in seen]
    chosen = distinct([sizes_of(most), sizes_of(best)])
    ladders = [_ladder(*ends) for ends in zip(sizes_of(least), sizes_of(most), strict=True)]
    log_times = {
        sizes: np.where((calls <= sizes).all(1), math.log(cost(at(sizes))), np.inf)
        for sizes in (*itertools.product(*ladders), *chosen)
    }

    def mean_time(shapes: list[tuple[int, ...]]) -> float:
        return math.exp(np.average(np.min([log_times[s] for s in shapes], 0), weights=weights))

    while len(chosen) < _MOST_SHAPES:
        more = min(([*chosen, sizes] for sizes in log_times), key=mean_time)
        if mean_time(more) > _WORTHWHILE * mean_time(chosen):
            break
        chosen = more
    return [at(sizes) for sizes in chosen]


def _ladder(low: int, high: int) -> list[int]:
    """The sizes that kernels like: powers of two, and halfway between them."""
    liked = (factor << power for factor in (1, 3) for power in range(high.bit_length()))
    return sorted({low, high, *(size for size in liked if low < size < high)})


def _sample_shapes(problem: Problem) -> list[Shapes]:
    data = problem.data
    numbers = range(0, len(data), math.ceil(len(data) / _MOST_CALLS)) if data else ()
    return [{n: a.shape for n, a in data.read(i).items()} for i in numbers if data]


def _cost(gpu: Gpu, recipe: Recipe) -> Callable[[Shapes], float]:
    """A straight line through the engine's times on its smallest and its largest sample."""
    folder, names = gpu.ready(recipe)[1], gpu.problem.profile

    def size_of(shapes: Shapes) -> int:
        return sum(math.prod(shapes[name]) for name in names)

    by_size = {size_of({n: s.feeds[n].shape for n in names}): s for s in gpu.bench.samples}
    ends = [min(by_size), max(by_size)]
    times = sorted(gpu.call("replay_ms", folder, by_size[size].feeds) for size in ends)
    return lambda shapes: float(np.interp(size_of(shapes), ends, times))


def _with_static_engine(
    gpu: Gpu, recipe: Recipe, samples: list[Sample], plain: Prepared
) -> Prepared:
    """If it is right at every shape, and no slower. Otherwise the range's engine serves them."""
    problem, (graph, own) = gpu.problem, gpu.ready(recipe)
    if not (own / ENGINE).exists() or (own / ENGINE).stat().st_size > MOST_PLAN_BYTES:
        return plain
    gpu.bench.say(f"building a static engine for {len(samples)} shapes")
    folder, known = gpu.workdir.new_folder(), [id(sample) for sample in gpu.bench.samples]
    timed = next((sample for sample in samples if id(sample) in known), samples[0]).feeds
    try:
        usual = gpu.call("replay_ms", own, timed)
        with gpu.bench.trial(), gpu.workdir.written(without_provenance(graph)) as onnx:
            gpu.workdir.worker.call(build_static, onnx, plain.shapes, folder / ENGINE)
        if all(gpu.hold(graph, folder, problem.model, s, recipe.tolerance) for s in samples):
            gain = usual / gpu.call("replay_ms", folder, timed)
            return replace(plain, plan=folder / ENGINE, gain=gain) if gain > _WORTHWHILE else plain
    except LabkitError as error:
        gpu.failure(error)
    return plain


def _sample_at(gpu: Gpu, shapes: Shapes) -> Sample | None:
    problem = gpu.problem
    for sample in gpu.bench.samples:
        if all(sample.feeds[name].shape == tuple(shape) for name, shape in shapes.items()):
            return sample
    for feeds in problem.resized_feeds(shapes):
        with suppress(RunError):  # The model need not run at every size.
            reference = Reference.of(problem.model, feeds, problem.workdir)
            return None if reference.with_nan else Sample(feeds, reference)
    return None
