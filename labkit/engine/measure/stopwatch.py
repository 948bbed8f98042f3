"""Timing contenders in turns."""

import time
import warnings
from collections.abc import Callable, Mapping

import torch

from labkit.base.machine.gpu import disturbances
from labkit.engine.measure.contenders import Contender
from labkit.engine.measure.timings import Clock, Stats, Timing, Timings
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.errors import TimingWarning, UsageError

CALLS_A_TURN = 10


def time_contenders(
    contenders: Mapping[str, Contender],
    *,
    samples: int = 200,
    warm_up: int = 30,
    cold: bool = False,
    burst: int = 1,
    helpers: int = 0,
) -> Timings:
    """Time the contenders in short turns, so that a drifting clock speed hits all alike.

    gpu: CUDA events around work that was queued in advance, so the GPU never waits for Python.
    host: how long the call keeps the calling thread. end_to_end: from the call to the result.
    With `cold`, other data is put through the L2 cache before each sample of the gpu clock.
    With `burst`, each such sample is the mean of that many calls in a row. That steadies the median
    of work which alternates between two speeds, and hides its tail.
    `helpers` is how many idle processes of the caller's are on the GPU, and need no warning.
    """
    if not contenders or not all(isinstance(c, Contender) for c in contenders.values()):
        raise UsageError("give a dict from name to Contender(work, comparison)")
    if samples < CALLS_A_TURN or warm_up < 1:
        raise UsageError(f"timing needs at least {CALLS_A_TURN} samples and one warm-up call")
    if burst < 1 or (cold and burst > 1):
        raise UsageError(f"burst is 1 or more, and 1 for a cold cache; not {burst}")
    require_gpu("timing")
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # Read, not written: dirty lines would charge their write-back to the work that follows.
    evict = torch.ones(device.L2_cache_size, device="cuda").sum if cold else lambda: None
    laps = {
        name: _Laps(contender, evict, burst)
        for name, contender in contenders.items()
        if contender.comparison is None or contender.comparison.passed
    }
    uuid = str(device.uuid)
    notes: set[str] = set()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        order = list(laps.values())
        for lap in order:
            for _ in range(warm_up):
                lap.work()
        cycles_per_ms = _spin_rate()
        for done in range(0, samples, CALLS_A_TURN):
            for lap in order:
                lap.take_turn(min(CALLS_A_TURN, samples - done), cycles_per_ms)
            order = order[1:] + order[:1]
            notes |= disturbances(uuid, helpers)
    torch.cuda.synchronize()

    for name, lap in laps.items():
        if lap.starved > samples / 2:
            notes.add(f"{name} waits for the GPU inside its call, so its GPU time has host gaps.")
    for note in sorted(notes):
        warnings.warn(note, TimingWarning, stacklevel=2)
    return Timings(
        {
            name: Timing(contender.comparison, laps[name].stats() if name in laps else {})
            for name, contender in contenders.items()
        },
        tuple(sorted(notes)),
    )


class _Laps:
    """The samples of one contender."""

    def __init__(self, contender: Contender, evict: Callable[[], object], burst: int) -> None:
        self.work, self.calls = contender.work, contender.calls
        self.evict, self.burst = evict, burst
        self.series: dict[Clock, list[float]] = {"gpu": [], "host": [], "end_to_end": []}
        self.starved = 0

    def take_turn(self, calls: int, cycles_per_ms: float) -> None:
        stream = torch.cuda.current_stream()
        self.work()  # Brings this contender's data back into the caches.
        stream.synchronize()
        for _ in range(calls):
            called = time.perf_counter()
            self.work()
            returned = time.perf_counter()
            stream.synchronize()
            self.series["end_to_end"].append((time.perf_counter() - called) * 1e3)
            self.series["host"].append((returned - called) * 1e3)

        head_start_ms = 2 * self.burst * Stats.of(self.series["host"][-calls:]).median + 0.2
        for _ in range(calls):
            for spare in (1, 4):  # If the host stalls, once more with time to spare.
                self.evict()
                cycles = int(spare * head_start_ms * cycles_per_ms)
                elapsed, queued_in_time = _gpu_ms(self._work_a_burst, cycles)
                if queued_in_time:
                    break
            self.series["gpu"].append(elapsed / self.burst)
            self.starved += not queued_in_time

    def _work_a_burst(self) -> None:
        for _ in range(self.burst):
            self.work()

    def stats(self) -> dict[Clock, Stats]:
        return {
            clock: Stats.of([ms / self.calls for ms in samples])
            for clock, samples in self.series.items()
        }


def _gpu_ms(work: Callable[[], object], spin_cycles: int) -> tuple[float, bool]:
    """Hold the stream with a spinning kernel while `work` is queued behind it."""
    stream = torch.cuda.current_stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(spin_cycles)
    start.record(stream)
    work()
    end.record(stream)
    queued_in_time = not start.query()
    end.synchronize()
    return start.elapsed_time(end), queued_in_time


def _spin_rate() -> float:
    cycles = 2_000_000
    return cycles / min(_gpu_ms(lambda: torch.cuda._sleep(cycles), cycles)[0] for _ in range(3))
