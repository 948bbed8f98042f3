"""Timing labkit's kernel beside torch's, and beside one pass over the same bytes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from labkit.kernel.on_torch import grid_sample_5d
from labkit.measure.contenders import repeated_in_graph
from labkit.measure.stopwatch import time_contenders
from labkit.measure.timings import Timings
from labkit.workbook.warps import WORK

FORMS = {
    "fp32": (torch.float32, torch.contiguous_format),
    "fp16": (torch.float16, torch.contiguous_format),
    "fp16, channels-last": (torch.float16, torch.channels_last_3d),
}


def time_warp(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    *,
    compiled: bool = False,
) -> Timings:
    """Of "torch", "labkit", "one pass" and, if asked, "torch.compile". Each must first be right.

    torch takes the grid only in the volume's type, so it is held to its own result on that. labkit
    keeps the fp32 grid, and is held to fp32 torch.
    """
    sample = partial(
        functional.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=False
    )
    exact, rounded = sample(volume.float(), grid), grid.to(volume.dtype)
    moved = volume.nbytes + grid.nbytes + exact.numel() * volume.itemsize
    traffic = torch.rand(moved // 8, device=volume.device)  # It is read, and as much is written.
    ways: dict[str, tuple[Callable[[], torch.Tensor], torch.Tensor]] = {
        "torch": (partial(sample, volume, rounded), theirs := sample(volume, rounded)),
        "labkit": (partial(grid_sample_5d, volume, grid, mode, padding_mode), exact),
        "one pass": (traffic.neg, -traffic),
    }
    if compiled:
        torch.compiler.reset()  # Or it gives up after eight shapes.
        version = torch.compile(lambda *both: sample(*both), fullgraph=True, dynamic=False)
        ways["torch.compile"] = partial(version, volume, rounded), theirs
    precision = "fp32" if volume.dtype == torch.float32 else "fp16"
    contenders = {name: repeated_in_graph(*way, precision, 10) for name, way in ways.items()}
    for contender in contenders.values():
        if contender.comparison is not None:
            contender.comparison.require()
    return time_contenders(contenders, samples=10, warm_up=2)


def time_users_work(*, compiled: bool = False) -> Iterator[tuple[str, str, Timings]]:
    """Each kind of work in each form of its volume."""
    for work, make in WORK.items():
        torch.manual_seed(0)
        volume, grid = make(device="cuda")
        for form, (dtype, memory_format) in FORMS.items():
            given = volume.to(dtype, memory_format=memory_format)
            yield work, form, time_warp(given, grid, compiled=compiled)
