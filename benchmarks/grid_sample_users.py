"""labkit's kernel on the work that people use a 5D grid_sample for, and in an eager loop.

python benchmarks/grid_sample_users.py [RESULT.json]
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch.nn import functional

import labkit
from labkit.base.files import strict_json, write_text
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
    eager, rows, gains = eager_microseconds(), [], []
    for work, form, timings in time_users_work():
        times = timings.microseconds()
        gains.append(times["torch"] / times["labkit"])
        shown = {f"{name}_us": round(us, 2) for name, us in times.items()}
        rows.append({"work": work, "form": form, **shown, "speedup": round(gains[-1], 3)})
    mean = statistics.geometric_mean(gains)
    print(pd.DataFrame(rows).to_string(index=False))
    print(f"Geometric mean {mean:.2f}×; the least is {min(gains):.2f}×. Eager, in µs: {eager}")
    if len(sys.argv) > 1:
        found = {"users_geomean_speedup_vs_torch": mean, "eager_us": eager, "rows": rows}
        write_text(
            Path(sys.argv[1]), strict_json({"board": labkit.describe_board().caption} | found)
        )


if __name__ == "__main__":
    main()
