"""What enters a timing: some work, and the comparison that vouches for its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from labkit.engine.call import Call
from labkit.engine.cuda_graph import CudaGraph
from labkit.engine.hybrid_runner import HybridCall
from labkit.measure.parity import Comparison, compare
from labkit.numerics import Tolerance


@dataclass(frozen=True)
class Contender:
    """`work` queues one run on the current stream; `comparison` vouches for its output."""

    work: Callable[[], object]
    comparison: Comparison | None
    calls: int = 1
    """How many runs `work` really queues. Times are given for one."""


def checked_contenders(
    name: str,
    subject: Call | HybridCall | Callable[[], Any],
    reference: Any,
    precision: str | Tolerance,
) -> dict[str, Contender]:
    """`name` and "`name` + graph", each compared with `reference` on a run of its own.

    `subject` is a prepared call, or a function that returns a tensor or a dict of them. Buffers
    are filled with NaN first, so that a run which does nothing cannot pass on an earlier result.
    """
    work: Callable[[], Any]
    if isinstance(subject, Call | HybridCall):
        work, graph, callers = subject.enqueue, subject.capture(), []
        _spoil(subject.outputs, sparing=[])
        work()
        result = subject.outputs
    else:
        work, graph = subject, CudaGraph(subject)
        result = work()
        callers = _tensors(result)  # Memory that two runs both return may hold the inputs.
    plain = compare(result, reference, precision)
    replayed = compare(replay_afresh(graph, sparing=callers), reference, precision)
    return {
        name: Contender(work, plain),
        f"{name} + graph": Contender(graph.replay, replayed),
    }


def repeated_in_graph(
    function: Callable[[], Any], reference: Any, precision: str | Tolerance, calls: int = 20
) -> Contender:
    """`calls` runs in one CUDA graph, for work so short that a launch would distort its time."""

    def work() -> Any:
        for _ in range(calls - 1):
            function()
        return function()

    graph = CudaGraph(work)
    outputs = replay_afresh(graph, sparing=_tensors(function()))
    return Contender(graph.replay, compare(outputs, reference, precision), calls)


def replay_afresh(graph: CudaGraph, sparing: Sequence[torch.Tensor] = ()) -> Any:
    """The graph's outputs, after they were filled with NaN and it was replayed."""
    _spoil(graph.outputs, sparing)
    graph.replay()
    return graph.outputs


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]


def _spoil(outputs: Any, sparing: Sequence[torch.Tensor]) -> None:
    spared = {tensor.data_ptr() for tensor in sparing}
    with torch.inference_mode():
        for tensor in _tensors(outputs):
            if tensor.is_floating_point() and tensor.data_ptr() not in spared:
                tensor.fill_(torch.nan)
