"""Along which axes a call may be padded, or split, with no change in its result.

The padding is tried with loud noise too, so that a result which merely survives these values fails.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from labkit.base.comparing import TOLERANCES, faults
from labkit.base.records.bundle import FreeAxis
from labkit.check.problem.definition import Problem
from labkit.check.problem.inputs import resized
from labkit.check.problem.reference import runnable
from labkit.check.problem.sizes import Axis
from labkit.check.problem.workdir import Feeds, Run
from labkit.errors import RunError
from labkit.graph.guards import index_bounds

_LOUDER = 4


def varying_axes(problem: Problem) -> list[tuple[FreeAxis, Axis]]:
    """Axes of one range go together, unless one input has several of that range."""
    found: dict[tuple[Axis, int], dict[str, int]] = {}
    for name, three in problem.profile.items():
        before = Counter[Axis]()
        for index, ends in enumerate(zip(*three, strict=True)):
            if ends[0] < ends[2]:
                found.setdefault((ends, before[ends]), {})[name] = index
                before[ends] += 1
    return [(FreeAxis(inputs), ends) for (ends, _), inputs in found.items()]


def free_axes(problem: Problem) -> Iterator[FreeAxis]:
    axes = varying_axes(problem)
    if not (axes and problem.reference) or problem.data_sized or problem.prepared or problem.stream:
        return
    # An index into an axis that varies would count the padding as rows of its table.
    if any(bound.table for bound in index_bounds(problem.model, from_torch=False)):
        return
    run = problem.workdir.runner(runnable(problem.model))
    for axis, ends in axes:
        masks = [name for name in axis.inputs if _is_mask(name, problem.feeds[name])]
        hiding = dict.fromkeys(masks, 0)
        inverted = {name: int(problem.feeds[name].dtype == bool) for name in masks}
        for fills in distinct([{}, hiding, inverted]):
            with suppress(RunError):
                if free := _verified(run, problem.feeds, replace(axis, fills=fills), ends):
                    yield free
                    break


def distinct(items: list) -> list:
    return [item for index, item in enumerate(items) if item not in items[:index]]


def _is_mask(name: str, array: np.ndarray) -> bool:
    """A mask gets no noise, so an example that merely is all zeros must not pass for one."""
    binary = bool(np.isin(array, (0, 1)).all() and array.any())
    return array.dtype == bool or (binary and (array.dtype.kind != "f" or "mask" in name))


def _verified(run: Run, feeds: Feeds, axis: FreeAxis, ends: Axis) -> FreeAxis | None:
    """From the inputs' own size to the largest, and by one step from the smallest."""
    least, own = max(ends[0], 1), axis.size_in({name: a.shape for name, a in feeds.items()})
    splits = not axis.fills and set(axis.inputs.values()) == {0}
    trials = sorted({(min(max(own, 2), ends[2] - 1), ends[2]), (least, least + 1)}, reverse=True)
    for size, larger in trials:
        if not 0 < size < larger <= ends[2]:
            return None
        shapes = axis.resized({name: a.shape for name, a in feeds.items()}, size)
        given = {name: resized(feeds[name], shape) for name, shape in shapes.items()}
        expected = run(given)
        for noisy in (False, True):
            padded = given | {n: _padded(given[n], n, axis, larger, noisy) for n in axis.inputs}
            outputs = run(padded)
            if not axis.outputs:
                axis = replace(axis, outputs=_following(expected, outputs, size, larger))
            if _differ(_rows(outputs, axis.outputs, slice(size)), expected):
                return None
        splits &= all(axis.outputs.get(name) == [0] for name in outputs)
        if splits:  # A causal model's rows ignore those after them, but not those before.
            rest = slice(min(size, larger - least), larger)
            alone = run(_rows(padded, dict.fromkeys(axis.inputs, (0,)), rest))
            splits = rest.start > 0 and not _differ(_rows(outputs, axis.outputs, rest), alone)
    return replace(axis, splits=splits)


def _padded(array: np.ndarray, name: str, axis: FreeAxis, size: int, noisy: bool) -> np.ndarray:
    """As the bundle does it, or with noise. Whole numbers stay in their range, as indices must."""
    index, random = axis.inputs[name], np.random.default_rng(0)
    more = array.take([-1] * (size - array.shape[index]), index)
    if name in axis.fills:
        more[...] = axis.fills[name]
    elif noisy and array.dtype.kind == "f":
        peak = np.abs(array[np.isfinite(array)]).max(initial=0) or 1
        more[...] = random.uniform(-_LOUDER, _LOUDER, more.shape) * float(peak)
    elif noisy:
        low, high = int(array.min()), int(array.max())
        low, high = (low, high) if low < high else (min(low, 0), max(high, 1))
        more[...] = random.integers(low, high + 1, more.shape)
    return np.concatenate([array, more], index)


def _following(small: Feeds, large: Feeds, size: int, larger: int) -> dict[str, list[int]]:
    """The axes of each output that have grown as the inputs have."""
    pairs = {name: zip(small[name].shape, large[name].shape, strict=False) for name in small}
    return {n: [i for i, pair in enumerate(pairs[n]) if pair == (size, larger)] for n in small}


def _rows(arrays: Feeds, axes: Mapping[str, list[int] | tuple[int]], part: slice) -> Feeds:
    return {
        name: a[tuple(part if i in axes.get(name, ()) else slice(None) for i in range(a.ndim))]
        for name, a in arrays.items()
    }


def _differ(actual: Feeds, expected: Feeds) -> bool:
    return bool(faults(actual, expected, TOLERANCES["fp32"]))
