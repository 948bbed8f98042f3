"""Which kernels some work launches, as the driver sees them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from labkit.errors import UnavailableError
from labkit.runtime.cuda_graph import require_gpu


@dataclass(frozen=True)
class Launch:
    name: str
    ms: float


def list_launches(work: Callable[[], object]) -> list[Launch]:
    """The kernels, copies and fills of one call, in order, from torch's profiler.

    The profiler can leave launches slower for the rest of the process; time the host's side first.
    """
    require_gpu("counting launches")
    work()
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            work()
            torch.cuda.synchronize()
        events = [event for event in trace.events() or () if event.device_type.name == "CUDA"]
    if not events:
        raise UnavailableError("torch's profiler saw no GPU work; on a Jetson it needs root")
    events.sort(key=lambda event: event.time_range.start)
    return [Launch(event.name, event.time_range.elapsed_us() / 1e3) for event in events]
