"""The kernel as a function of torch tensors."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from labkit.errors import UsageError
from labkit.files import StrPath
from labkit.kernel.compile import KERNEL_FILE, already_built, build_kernel
from labkit.kernel.interface import MODES, PADDINGS, ROUTES, Problem, open_library, require_success

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def grid_sample_5d(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    route: str = "auto",
    library: StrPath | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.grid_sample` for a volume on a GPU, queued on the current stream.

    The grid need not have the volume's type, and should stay fp32. `route` picks one of the
    kernels that "auto" chooses among. Without a `library`, the first call builds one.
    """
    problem = _problem(volume, grid, mode, padding_mode, align_corners, route)
    if not volume.is_cuda or grid.device != volume.device:
        raise UsageError(
            f"the volume is on {volume.device} and the grid on {grid.device}; put both on one GPU"
        )
    if torch.is_grad_enabled() and (volume.requires_grad or grid.requires_grad):
        raise UsageError("grid_sample_5d has no gradient. Call it under torch.no_grad().")
    with torch.cuda.device(volume.device):
        kernel = open_library(library or _default_library(volume.device))
        require_success(kernel, kernel.gs5d_check(problem))
        volume, grid = volume.resolve_neg().contiguous(), grid.resolve_neg().contiguous()
        output = volume.new_empty((*volume.shape[:2], *grid.shape[1:4]))
        workspace = volume.new_empty(kernel.gs5d_workspace_bytes(problem), dtype=torch.uint8)
        addresses = (tensor.data_ptr() for tensor in (volume, grid, output, workspace))
        stream = torch._C._cuda_getCurrentRawStream(volume.device.index)
        require_success(kernel, kernel.gs5d_launch(problem, *addresses, workspace.nbytes, stream))
    return output


def workspace_bytes(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    *,
    library: StrPath | None = None,
) -> int:
    """What `grid_sample_5d` takes beside its output. The tensors may be on any device."""
    problem = _problem(volume, grid, mode, "zeros", False, "auto")
    return open_library(library or _default_library(volume.device)).gs5d_workspace_bytes(problem)


@cache
def _default_library(device: torch.device) -> Path:
    """For the current GPU. `device` only keeps different GPUs' libraries apart."""
    return already_built(KERNEL_FILE) or build_kernel().path


def _problem(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str,
    padding: str,
    align_corners: bool | None,
    route: str,
) -> Problem:
    for name, tensor in (("volume", volume), ("grid", grid)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"the {name} must be a dense torch tensor")
    if volume.ndim != 5 or grid.ndim != 5 or (len(grid), grid.shape[4]) != (len(volume), 3):
        raise UsageError(
            f"the volume is {tuple(volume.shape)} and the grid {tuple(grid.shape)}; "
            "expected (N, C, D, H, W) and (N, D', H', W', 3)"
        )
    return Problem(
        *volume.shape,
        math.prod(grid.shape[1:4]),
        _number("the volume's type", volume.dtype, DTYPES),
        _number("the grid's type", grid.dtype, DTYPES),
        _number("mode", "linear" if mode in ("bilinear", "trilinear") else mode, MODES),
        _number("padding_mode", padding, PADDINGS),
        bool(align_corners),
        _number("route", route, ROUTES),
    )


def _number(what: str, given: object, choices: Sequence[object]) -> int:
    if given not in choices:
        raise UsageError(f"{what} is {given!r}. Choose from: {', '.join(map(str, choices))}")
    return choices.index(given)
