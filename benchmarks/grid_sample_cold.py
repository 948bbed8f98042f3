"""labkit's kernel against torch on chapter 05's cases, with the L2 cache emptied before each call.

python benchmarks/grid_sample_cold.py [RESULT.json]
"""

import itertools
from functools import partial

import speedups
import torch

import labkit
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
    timed = []
    for (case, shape), kind in itertools.product(CASES.items(), GRIDS):
        times = cold_microseconds(torch.randn(shape, device="cuda"), GRIDS[kind](shape, "cuda"))
        timed.append(({"case": case, "grid": kind}, times))
    speedups.report(timed, "geomean_speedup_vs_torch_cold")


if __name__ == "__main__":
    main()
