"""labkit's kernel against torch on chapter 05's cases, with the L2 cache emptied before each call.

python benchmarks/grid_sample_cold.py [RESULT.json]
"""

import itertools
import statistics
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch

import labkit
from labkit.base.files import strict_json, write_text
from labkit.models import Warp, random_grid, smooth_grid

CASES = {
    "guide": (1, 32, 16, 64, 64),
    "batch": (8, 32, 16, 64, 64),
    "motion": (22, 4, 16, 64, 64),
    "scan": (1, 1, 160, 192, 224),
    "field": (1, 3, 128, 128, 128),
}
GRIDS = {"random": random_grid, "smooth": smooth_grid}


def cold_microseconds(volume: torch.Tensor, grid: torch.Tensor) -> dict[str, float]:
    """One call to a graph, since only the first could find the cache cold. Its launch is timed."""
    answer, contenders = Warp()(volume, grid), {}
    ways = {
        "torch": partial(Warp(), volume, grid),
        "labkit": partial(labkit.grid_sample_5d, volume, grid),
    }
    for name, way in ways.items():
        contender = labkit.repeated_in_graph(way, answer, "fp32", calls=1)
        assert contender.comparison, name
        contenders[name] = contender
    return labkit.time_contenders(contenders, samples=20, warm_up=3, cold=True).microseconds()


def main() -> None:
    torch.manual_seed(0)
    rows, gains = [], []
    for (case, shape), kind in itertools.product(CASES.items(), GRIDS):
        times = cold_microseconds(torch.randn(shape, device="cuda"), GRIDS[kind](shape, "cuda"))
        gains.append(times["torch"] / times["labkit"])
        shown = {f"{name}_us": round(us, 2) for name, us in times.items()}
        rows.append({"case": case, "grid": kind, **shown, "speedup": round(gains[-1], 3)})
    mean = statistics.geometric_mean(gains)
    print(pd.DataFrame(rows).to_string(index=False))
    print(f"Geometric mean {mean:.2f}×; the least is {min(gains):.2f}×.")
    if len(sys.argv) > 1:
        found = {"board": labkit.describe_board().caption, "geomean_speedup_vs_torch_cold": mean}
        write_text(Path(sys.argv[1]), strict_json(found | {"rows": rows}))


if __name__ == "__main__":
    main()
