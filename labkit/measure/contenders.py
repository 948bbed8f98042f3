"""What enters a timing: some work, and the comparison that vouches for its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from labkit.engine.call import Call
from labkit.engine.cuda_graph import CudaGraph
from labkit.engine.hybrid_runner import HybridCall
from labkit.measure.parity import Comparison, compare
from labkit.numerics import Tolerance

# A fault that shows on one run in five slips through this many once in 7,500 tries.
RUNS = 40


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
    """`name` and "`name` + graph", each compared with `reference` on runs of its own.

    `subject` is a prepared call, or a function that returns a tensor or a dict of them. Buffers
    are filled with NaN first, so that a run which does nothing cannot pass on an earlier result.
    """
    if not isinstance(subject, Call | HybridCall):
        graph = CudaGraph(subject)
        plain = Contender(subject, worst_of_runs(subject, reference, precision))
        callers = _tensors(subject())  # Memory that two runs both return may hold the inputs.
    else:
        graph, callers = subject.capture(), []

        def run_afresh() -> Any:
            _spoil(subject.outputs, sparing=[])
            subject.enqueue()
            return subject.outputs

        plain = Contender(subject.enqueue, worst_of_runs(run_afresh, reference, precision))
    replayed = check_replays(graph, reference, precision, sparing=callers)
    return {name: plain, f"{name} + graph": Contender(graph.replay, replayed)}


def repeated_in_graph(
    function: Callable[[], Any], reference: Any, precision: str | Tolerance, calls: int = 20
) -> Contender:
    """`calls` runs in one CUDA graph, for work so short that a launch would distort its time."""

    def work() -> Any:
        for _ in range(calls - 1):
            function()
        return function()

    graph, callers = CudaGraph(work), _tensors(function())
    runs = max(3, RUNS // calls)
    return Contender(graph.replay, check_replays(graph, reference, precision, callers, runs), calls)


def check_replays(
    graph: CudaGraph,
    reference: Any,
    precision: str | Tolerance,
    sparing: Sequence[torch.Tensor] = (),
    runs: int = RUNS,
) -> Comparison:
    """The worst of several replays, each into outputs that were filled with NaN."""

    def replay_afresh() -> Any:
        _spoil(graph.outputs, sparing)
        graph.replay()
        return graph.outputs

    return worst_of_runs(replay_afresh, reference, precision, runs)


def worst_of_runs(
    run: Callable[[], Any], reference: Any, precision: str | Tolerance, runs: int = RUNS
) -> Comparison:
    """Kernels that race are right on most runs, so one run proves too little."""
    verdicts: list[Comparison] = []
    last: list[torch.Tensor] = []
    for _ in range(runs):
        tensors = _tensors(outputs := run())
        if verdicts and all(map(torch.equal, tensors, last)):
            verdicts.append(verdicts[-1])
        else:
            verdicts.append(compare(outputs, reference, precision))
            last = [tensor.clone() for tensor in tensors]
    worst = max(verdicts, key=lambda verdict: (not verdict, verdict.nrmse or 0))
    if (wrong := sum(not verdict for verdict in verdicts)) in (0, runs):
        return worst
    told = {
        name: replace(found, problem=f"in {wrong} of {runs} runs on one input, {found.problem}")
        for name, found in worst.outputs.items()
        if found.problem
    }
    return replace(worst, outputs=worst.outputs | told, intermittent=True)


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]


def _spoil(outputs: Any, sparing: Sequence[torch.Tensor]) -> None:
    spared = {tensor.data_ptr() for tensor in sparing}
    with torch.inference_mode():
        for tensor in _tensors(outputs):
            if tensor.is_floating_point() and tensor.data_ptr() not in spared:
                tensor.fill_(torch.nan)
