"""Speed, once the numbers match: the engine beside the original, and beside other candidates."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from labkit.base.machine.board import Board
from labkit.base.progress import announce
from labkit.check.problem.reference import runnable
from labkit.check.problem.tolerances import tolerance_of
from labkit.check.search.history import History, Raced, Timed
from labkit.check.search.judges import Gpu
from labkit.engine.tf32 import torch_tf32
from labkit.errors import DataSizedError, RunError
from labkit.graph.analysis import coarsest_arithmetic
from labkit.graph.onnx_runtime import time_session
from labkit.graph.recipe import Recipe

_CLEAR_LEAD, _CLEAR_GAIN = 1.25, 0.97


def race(gpu: Gpu, history: History) -> Timed:
    """Beside torch; or beside ONNX Runtime, for a file or a model that torch cannot run here."""
    problem, compared = gpu.problem, history.engine()
    graph, folder = gpu.ready(history.recipe)
    verified = compared.judged[0].comparison if compared and compared.judged else None
    tolerance = verified.tolerance if verified else tolerance_of(graph)
    # On the GPU torch draws noise of its own, and selects by its own rounding.
    for_torch = None if problem.noise or problem.data_sized else problem.reference
    announce("timing the engine beside the original")
    twin = problem.torch.twin if problem.torch else None
    arguments = (
        folder,
        problem.feeds,
        verified,
        tolerance,
        twin,
        for_torch,
        coarsest_arithmetic(graph),
    )
    if twin:  # The worker would take seconds to import the model's libraries.
        from labkit.check.search import gpu_worker

        with torch_tf32(True):
            timed = Timed(history.recipe, *gpu_worker.race(*arguments))
    else:
        timed = Timed(history.recipe, *gpu.call("race", *arguments))
    if any(name.startswith("torch") for name in timed.timings.contenders):
        return timed
    exact = runnable(problem.model)
    types = {value.name: value.dtype.numpy() for value in exact.graph.inputs if value.dtype}
    feeds = {name: array.astype(types[name]) for name, array in problem.feeds.items()}
    try:
        with gpu.workdir.written(exact) as path:
            return replace(timed, onnx_runtime=gpu.workdir.worker.call(time_session, path, feeds))
    except RunError as error:
        return replace(timed, absent=timed.absent | {"ONNX Runtime": str(error)})


def _milliseconds(history: History, whose: str) -> float | None:
    """On the GPU, of the fastest contender whose name begins so."""
    timed = history.last(Timed)
    if timed is None or timed.recipe != history.recipe or history.stuck is not None:
        return None
    found = timed.timings.contenders.items()
    times = [x.clocks["gpu"].least for name, x in found if name.startswith(whose) and x.clocks]
    return min(times, default=None)


def is_faster(gpu: Gpu, recipe: Recipe, other: Recipe) -> bool:
    """A first look at two engines, before any time goes into making the one right."""
    with suppress(DataSizedError):
        ours, theirs = (
            gpu.call("replay_ms", gpu.ready(r)[1], gpu.problem.feeds) for r in (recipe, other)
        )
        announce(f"{recipe.precision} takes {ours:.3g} ms, and {other.precision} {theirs:.3g}")
        return ours < _CLEAR_GAIN * theirs
    return True


def is_in_doubt(history: History, board: Board) -> bool:
    """Whether the plain spelling may be the faster, which takes another build to find out.

    Full TensorRT times its kernels, and has ones for the plain spelling that TensorRT-RTX lacks.
    """
    ours, theirs = _milliseconds(history, "engine"), _milliseconds(history, "torch")
    close = bool(ours and theirs and theirs < _CLEAR_LEAD * ours)
    return close or board.tensorrt.flavour == "TensorRT"


def fastest(first: History, others: Iterable[tuple[str, History | None]]) -> History:
    """Another candidate has to be clearly faster than the first."""
    best, times = first, {first.recipe.precision: _milliseconds(first, "engine")}
    for name, other in others:
        times[name] = (
            _milliseconds(other, "engine") if other and other.recipe != first.recipe else None
        )
        if other and (times[name] or math.inf) < _CLEAR_GAIN * (_milliseconds(best, "engine") or 0):
            best = other
    return best.then(Raced(times)) if len(times) > 1 else best
