"""labkit's kernel on the work that people use a 5D grid_sample for, and in an eager loop.

python benchmarks/grid_sample_users.py [RESULT.json]
"""

import statistics
import timeit
from functools import partial

import speedups
import torch
from torch.nn import functional

import labkit
from labkit.warps import WORK, time_users_work


def eager_microseconds(calls: int = 1000, rounds: int = 15) -> dict[str, float]:
    """A call's share of a loop on the guide's smooth case, the wait at its end included."""
    volume, grid = WORK["guide, smooth"](device="cuda")
    ways = {
        "torch": partial(functional.grid_sample, volume, grid, align_corners=False),
        "labkit": partial(labkit.grid_sample_5d, volume, grid),
        "torch.ops.labkit": partial(torch.ops.labkit.grid_sample_5d, volume, grid),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            seconds = timeit.timeit(way, number=calls)
            seconds += timeit.timeit(torch.cuda.synchronize, number=1)
            times[name].append(seconds / calls * 1e6)
    return {name: round(statistics.median(each), 2) for name, each in times.items()}


def main() -> None:
    eager = eager_microseconds()
    timed = [
        ({"work": work, "form": form}, timings.microseconds())
        for work, form, timings in time_users_work()
    ]
    speedups.report(timed, "users_geomean_speedup_vs_torch", eager_us=eager)
    print(f"Eager, in µs: {eager}")


if __name__ == "__main__":
    main()
