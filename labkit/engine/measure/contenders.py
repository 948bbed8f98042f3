"""What enters a timing: some work, and the comparison that vouches for its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from labkit.base.comparing import Comparison, Tolerance, compare, worst
from labkit.engine.runtime.call import Call, enqueue_for_outputs
from labkit.engine.runtime.chain import ChainCall
from labkit.engine.runtime.cuda_graph import CudaGraph

# A fault that shows on one run in five slips through this many once in 7,500 tries.
RUNS = 40
Judge = Callable[[Any], Comparison]


@dataclass(frozen=True)
class Contender:
    """`work` queues one run on the current stream; `comparison` vouches for its output."""

    work: Callable[[], object]
    comparison: Comparison | None
    calls: int = 1
    """How many runs `work` really queues. Times are given for one."""


def checked_contenders(
    name: str,
    subject: Call | ChainCall | Callable[[], Any],
    reference: Any,
    precision: str | Tolerance,
) -> dict[str, Contender]:
    """`name` and "`name` + graph", each compared with `reference` on runs of its own.

    `subject` is a prepared call, or a function that returns a tensor or a dict of them. Buffers
    are poisoned first, so that a run which does nothing cannot pass on an earlier result.
    """
    if torch.cuda.is_available():  # There a large output is compared far sooner.
        reference = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, reference)
    judge = partial(compare, reference=reference, precision=precision)
    if isinstance(subject, Call | ChainCall):
        plain, graph, callers = checked_call(subject, judge), subject.capture(), []
    else:
        plain, graph = Contender(subject, worst_of_runs(subject, judge)), CudaGraph(subject)
        callers = _tensors(subject())  # Memory that two runs both return may hold the inputs.
    return {name: plain, f"{name} + graph": checked_graph(graph, judge, callers)}


def repeated_in_graph(
    function: Callable[[], Any], reference: Any, precision: str | Tolerance, calls: int = 20
) -> Contender:
    """`calls` runs in one CUDA graph, for work so short that a launch would distort its time."""

    def work() -> Any:
        for _ in range(calls - 1):
            function()
        return function()

    judge = partial(compare, reference=reference, precision=precision)
    found = checked_graph(CudaGraph(work), judge, _tensors(function()), max(3, RUNS // calls))
    return replace(found, calls=calls)


def checked_call(call: Call | ChainCall, judge: Judge) -> Contender:
    run = partial(enqueue_for_outputs, call)
    return Contender(call.enqueue, worst_of_runs(run, judge, _tensors(call.outputs)))


def checked_graph(
    graph: CudaGraph, judge: Judge, sparing: Sequence[torch.Tensor] = (), runs: int = RUNS
) -> Contender:
    """`sparing` is memory among the graph's outputs that a replay reads and does not write."""

    def run() -> Any:
        graph.replay()
        return graph.outputs

    spared = {tensor.data_ptr() for tensor in sparing}
    buffers = [tensor for tensor in _tensors(graph.outputs) if tensor.data_ptr() not in spared]
    return Contender(graph.replay, worst_of_runs(run, judge, buffers, runs))


def worst_of_runs(
    run: Callable[[], Any], judge: Judge, buffers: Sequence[torch.Tensor] = (), runs: int = RUNS
) -> Comparison:
    """Kernels that race are right on most runs, so one run proves too little.

    The `buffers` that `run` should write are poisoned before each.
    """
    verdicts: list[Comparison] = []
    last: list[torch.Tensor] = []
    for index in range(runs):
        with torch.inference_mode():
            for tensor in buffers:
                tensor.fill_(_poison(tensor.dtype)[index % 2])
        outputs = run()
        tensors = _tensors(outputs)
        if verdicts and all(map(torch.equal, tensors, last)):
            verdicts.append(verdicts[-1])
        else:
            verdicts.append(judge(outputs))
            last = [tensor.clone() for tensor in tensors]
    found = worst(verdicts)
    if (wrong := sum(not verdict for verdict in verdicts)) in (0, runs):
        return found
    told = {
        name: replace(output, problem=f"in {wrong} of {runs} runs on one input, {output.problem}")
        for name, output in found.outputs.items()
        if output.problem
    }
    return replace(found, outputs=found.outputs | told, intermittent=True)


def _poison(dtype: torch.dtype) -> tuple[float, float]:
    """Any one integer could be the right answer, so two take turns."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan, torch.nan
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]
