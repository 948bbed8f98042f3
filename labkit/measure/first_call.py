"""What the first call into a CUDA library costs, which only a new process can tell."""

import time
from pathlib import Path

import torch

from labkit.files import StrPath, user_path
from labkit.isolate import Worker
from labkit.kernel.on_torch import grid_sample_5d


def first_call_seconds(library: StrPath, driver_cache: StrPath) -> float:
    """One small fp32 call, with the loading and any compiling of its kernels.

    The driver keeps what it compiles in the folder `driver_cache`; an empty one is a cold start.
    """
    file, cache = (user_path(path).absolute() for path in (library, driver_cache))
    with Worker({"CUDA_CACHE_PATH": str(cache), "CUDA_CACHE_DISABLE": "0"}) as worker:
        return worker.call(_first_call, file)


def _first_call(library: Path) -> float:
    volume, grid = torch.ones(1, 4, 8, 8, 8).cuda(), torch.zeros(1, 8, 8, 8, 3).cuda()
    torch.cuda.synchronize()  # Starting CUDA is not the library's cost.
    started = time.perf_counter()
    grid_sample_5d(volume, grid, library=library)
    torch.cuda.synchronize()
    return time.perf_counter() - started
