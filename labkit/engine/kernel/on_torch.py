"""The 5D grid_sample kernel on torch tensors, as a function and as an operator.

That operator stands for torch's own in an ONNX export, and otherwise for `_kernel`, which is opaque
to torch.compile and has the gradient.
"""

import ctypes
import math
import os
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.nn import functional

from labkit.base.files import StrPath
from labkit.base.plugin_interface import (
    MODES,
    PADDINGS,
    ROUTES,
    Layout,
    Problem,
    open_library,
    require_success,
)
from labkit.engine.kernel.compile import KERNEL_FILE, already_built, build_kernel
from labkit.errors import UsageError

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FORMATS = (torch.contiguous_format, torch.channels_last_3d)
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A tensor's shape, strides and type."""
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


class Settings(NamedTuple):
    """The arguments that follow the two tensors, with the operator's defaults."""

    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False
    route: str = "auto"
    library: str | None = None
    memory_format: torch.memory_format | None = None


def launch(volume: torch.Tensor, grid: torch.Tensor, *settings: Any) -> torch.Tensor:
    """For tensors on one GPU. `settings` are the fields of `Settings`.

    A small warp takes the GPU less time than this takes the host. So the output, the workspace and
    the stream come from torch's private functions, which are quicker than its public ones.
    """
    if (device := volume.get_device()) != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(volume, grid, *settings)
    if volume.is_neg() or grid.is_neg():
        volume, grid = volume.resolve_neg(), grid.resolve_neg()
    plan = plan_for(_form(volume), _form(grid), device, settings)
    queue, copies_grid, form, size, kernel = plan
    if copies_grid:
        grid = grid.contiguous()
    output, stream = _empty_strided_cuda(*form), torch._C._cuda_getCurrentRawStream(device)
    workspace = size and torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    try:
        status = queue(
            volume.data_ptr(), grid.data_ptr(), output.data_ptr(), workspace, size, stream
        )
    finally:
        if workspace:
            torch._C._cuda_cudaCachingAllocator_raw_delete(workspace)
    if status:
        require_success(kernel, status)
    return output


def _form(tensor: torch.Tensor) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype


@lru_cache(1024)
def plan_for(volume: Form, grid: Form, device: int, settings: tuple) -> tuple:
    """The C launch with its problem and layout given, whether the grid must first be made
    contiguous, the output's form, the workspace's bytes, and the library."""
    (shape, strides, dtype), (grid_shape, grid_strides, _) = volume, grid
    chosen = Settings(*settings)
    *numbers, route, channels_last = _numbers(volume, grid, chosen)
    points = math.prod(grid_shape[1:4])
    problem = Problem(*shape, points, *numbers, chosen.align_corners, route)
    flat = grid_shape[0], points, 3
    try:
        seen = torch.empty_strided(grid_shape, grid_strides, device="meta").view(flat).stride()
    except RuntimeError:  # Its points are not evenly spaced in memory.
        seen = None
    layout = Layout(strides, seen or (3 * points, 3, 1), channels_last)
    kernel = open_library(chosen.library or _default_library(device))
    output_shape = *shape[:2], *grid_shape[1:4]
    output = torch.empty(output_shape, device="meta", memory_format=chosen.memory_format)
    queue = partial(kernel.gs5d_launch_strided, ctypes.byref(problem), ctypes.byref(layout))
    size = kernel.gs5d_workspace_bytes_strided(problem, layout)
    return queue, seen is None, (output_shape, output.stride(), dtype), size, kernel


def _numbers(volume: Form, grid: Form, chosen: Settings) -> list[int]:
    """Each choice as the C interface's number. What the kernel cannot take is refused."""
    (shape, _, dtype), (grid_shape, _, grid_dtype) = volume, grid
    if len(shape) != 5 or len(grid_shape) != 5 or grid_shape[0] != shape[0] or grid_shape[4] != 3:
        raise UsageError(
            f"the volume is {tuple(shape)} and the grid {tuple(grid_shape)}; "
            "expected (N, C, D, H, W) and (N, D', H', W', 3)"
        )
    mode = "linear" if chosen.mode in ("bilinear", "trilinear") else chosen.mode
    return [
        _number("the volume's type", dtype, DTYPES),
        _number("the grid's type", grid_dtype, DTYPES),
        _number("mode", mode, MODES),
        _number("padding_mode", chosen.padding_mode, PADDINGS),
        _number("route", chosen.route, ROUTES),
        _number("memory_format", chosen.memory_format or FORMATS[0], FORMATS),
    ]


@cache
def _default_library(device: int) -> Path:
    """For the current GPU. `device` only keeps different GPUs' libraries apart."""
    return already_built(KERNEL_FILE) or build_kernel().path


def _number(what: str, given: object, choices: Sequence[object]) -> int:
    if given not in choices:
        raise UsageError(f"{what} is {given!r}. Choose from: {', '.join(map(str, choices))}")
    return choices.index(given)


def grid_sample_5d(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    route: str = "auto",
    library: StrPath | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`torch.nn.functional.grid_sample` for a volume, queued on the current stream.

    The grid need not have the volume's type, and should stay fp32. `route` picks one of the
    kernels that "auto" chooses among. Without a `library`, the first call on a GPU builds one.
    `memory_format` is the result's, which may also be `torch.channels_last_3d`.
    """
    aligned, path = bool(align_corners), None if library is None else os.fspath(library)
    if not torch.compiler.is_compiling() and _needs_no_dispatcher(volume, grid):
        return launch(volume, grid, mode, padding_mode, aligned, route, path, memory_format)
    _require_usable(volume, grid, Settings(mode, padding_mode, aligned, route, path, memory_format))
    operator = _operator if torch.jit.is_tracing() else torch.ops.labkit.grid_sample_5d
    options = {"route": route, "library": path, "memory_format": memory_format}
    return operator(volume, grid, mode, padding_mode, aligned, **options)


def workspace_bytes(
    volume: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    *,
    library: StrPath | None = None,
) -> int:
    """What `grid_sample_5d` takes beside its output. The tensors may be on any device."""
    chosen = Settings(mode, library=None if library is None else os.fspath(library))
    _require_dense(volume, grid)
    *_, size, _ = plan_for(_form(volume), _form(grid), volume.get_device(), chosen)
    return size


def _needs_no_dispatcher(volume: torch.Tensor, grid: torch.Tensor) -> bool:
    """Going through torch's takes longer than a small warp, so a plain eager call goes around."""
    return (
        type(volume) in _ORDINARY
        and type(grid) in _ORDINARY
        and volume.is_cuda
        and grid.is_cuda
        and volume.get_device() == grid.get_device()
        and volume.layout is grid.layout is torch.strided
        and not ((volume.requires_grad or grid.requires_grad) and torch.is_grad_enabled())
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._is_tracing()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
    )


def _require_dense(volume: torch.Tensor, grid: torch.Tensor) -> None:
    for name, tensor in (("volume", volume), ("grid", grid)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"the {name} must be a dense torch tensor")


def _require_usable(volume: torch.Tensor, grid: torch.Tensor, chosen: Settings) -> None:
    _require_dense(volume, grid)
    if not torch.jit.is_tracing():  # There a size is a tensor, and comparing it gives a warning.
        _numbers(_form(volume), _form(grid), chosen)
    if grid.device != volume.device:
        raise UsageError(
            f"the volume is on {volume.device} and the grid on {grid.device}; put both on one GPU"
        )


def _operator(volume: torch.Tensor, grid: torch.Tensor, *given: Any, **named: Any) -> torch.Tensor:
    chosen = Settings(*given, **named)
    _require_usable(volume, grid, chosen)
    # Under autocast the result has the type of torch's.
    if volume.is_cuda and torch.is_autocast_enabled("cuda"):
        volume = volume.to(torch.promote_types(volume.dtype, grid.dtype))
    elif volume.is_cpu and torch.is_autocast_enabled("cpu"):
        volume = volume.float()
    exports = torch.onnx.is_in_onnx_export() or torch.jit.is_tracing()
    run = _in_torch if exports else torch.ops.labkit._kernel
    return run(volume, grid, *chosen)


def _in_torch(volume: torch.Tensor, grid: torch.Tensor, mode: str, *rest: Any) -> torch.Tensor:
    padding_mode, align_corners, *_ = rest
    mode = "nearest" if mode == "nearest" else "bilinear"
    found = functional.grid_sample(volume.float(), grid.float(), mode, padding_mode, align_corners)
    return found.to(volume.dtype)


def _on_cpu(volume: torch.Tensor, grid: torch.Tensor, *settings: Any) -> torch.Tensor:
    return _empty_output(volume, grid, *settings).copy_(_in_torch(volume, grid, *settings))


def _empty_output(volume: torch.Tensor, grid: torch.Tensor, *settings: Any) -> torch.Tensor:
    shape = *volume.shape[:2], *grid.shape[1:4]
    return torch.empty(shape, dtype=volume.dtype, device=volume.device, memory_format=settings[-1])


def _remember(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    volume, grid, mode, padding_mode, align_corners = inputs[:5]
    ctx.save_for_backward(volume, grid)
    ctx.settings = int(mode == "nearest"), PADDINGS.index(padding_mode), align_corners


def _gradients(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """torch's own backward pass, in fp32 as the kernel's forward pass is."""
    volume, grid = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:2]
    found = torch.ops.aten.grid_sampler_3d_backward(
        upstream.float(), volume.float(), grid.float(), *ctx.settings, wanted
    )
    pairs = zip(found, (volume, grid), wanted, strict=True)
    return *(gradient.to(x.dtype) if wants else None for gradient, x, wants in pairs), *[None] * 6


_LIBRARY = torch.library.Library("labkit", "FRAGMENT")
_LIBRARY.define(
    "grid_sample_5d(Tensor volume, Tensor grid, str mode='bilinear', str padding_mode='zeros', "
    "bool align_corners=False, *, str route='auto', str? library=None, "
    "MemoryFormat? memory_format=None) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.define(
    "_kernel(Tensor volume, Tensor grid, str mode, str padding_mode, bool align_corners, "
    "str route, str? library, MemoryFormat? memory_format) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.impl("grid_sample_5d", _operator, "CompositeImplicitAutograd")
_LIBRARY.impl("_kernel", launch, "CUDA")
_LIBRARY.impl("_kernel", _on_cpu, "CPU")
torch.library.register_fake("labkit::_kernel", _empty_output, lib=_LIBRARY)
torch.library.register_autograd(
    "labkit::_kernel", _gradients, setup_context=_remember, lib=_LIBRARY
)
