"""What people use a 5D grid_sample for, each as a volume and its grid in fp32, and its times."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from matplotlib import cbook
from matplotlib.image import imread
from torch.nn import functional

from labkit.engine.kernel.on_torch import grid_sample_5d
from labkit.engine.measure.contenders import repeated_in_graph
from labkit.engine.measure.stopwatch import time_contenders
from labkit.engine.measure.timings import Timings
from labkit.models import identity_grid, smooth_grid

VolumeAndGrid = tuple[torch.Tensor, torch.Tensor]


def photograph(height: int, width: int, device: str = "cpu") -> torch.Tensor:
    """Matplotlib's portrait of Grace Hopper in [0, 1], repeated so that it keeps its detail."""
    pixels = torch.tensor(imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    times = math.ceil(height / len(pixels)), math.ceil(width / pixels.shape[1]), 1
    return pixels.to(device).repeat(times)[:height, :width] / 255


def colour_table(
    size: int = 33, image: Sequence[int] = (1080, 1920), device: str = "cpu"
) -> VolumeAndGrid:
    """A colour grade. Each pixel's red, green and blue are its place in the table."""
    colours = (identity_grid((size,) * 3, device).movedim(-1, 1) + 1) / 2
    graded = colours ** torch.tensor([0.6, 1.0, 1.7], device=device).view(3, 1, 1, 1)
    return graded.contiguous(), 2 * photograph(image[0], image[1], device)[None, None] - 1


def bilateral_grid(
    shape: Sequence[int] = (1, 12, 8, 16, 16),
    image: Sequence[int] = (1080, 1920),
    device: str = "cpu",
) -> VolumeAndGrid:
    """Slicing, as in HDRNet: x and y are the pixel's place, and z is its brightness."""
    grid = identity_grid((1, *image), device)
    grid[..., 2] = 2 * photograph(image[0], image[1], device).mean(-1) - 1
    return torch.randn(*shape, device=device), grid.repeat(shape[0], 1, 1, 1, 1)


def rays(
    shape: Sequence[int] = (1, 12, 160, 160, 160),
    count: int = 8192,
    samples: int = 192,
    device: str = "cpu",
) -> VolumeAndGrid:
    """A training batch of a radiance field: unrelated straight lines, in every direction."""
    centres, directions = torch.randn(2, shape[0], 1, count, 1, 3).to(device)
    along = torch.linspace(-1, 1, samples, device=device)[:, None]
    grid = 0.3 * centres + along * functional.normalize(directions, dim=-1)
    return torch.randn(*shape, device=device), grid


def rotated_scans(
    shape: Sequence[int] = (2, 1, 128, 128, 128), device: str = "cpu"
) -> VolumeAndGrid:
    """Augmentation: each scan turns about all three axes, by 15 to 45 degrees about each."""
    angles = torch.deg2rad(15 + 30 * torch.rand(shape[0], 1, 3))
    rotations = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3)[None], angles))
    grid = identity_grid(shape[2:], device) @ rotations.to(device)[:, None, None]
    return torch.randn(*shape, device=device), grid


def smooth_warp(shape: Sequence[int] = (1, 8, 48, 128, 160), device: str = "cpu") -> VolumeAndGrid:
    """A gentle deformation, such as aligns a cost volume with another view."""
    return torch.randn(*shape, device=device), smooth_grid(shape, device)


def camera_lift(
    shape: Sequence[int] = (6, 32, 1, 56, 100),
    voxels: Sequence[int] = (128, 8, 128),
    device: str = "cpu",
) -> VolumeAndGrid:
    """Features of a ring of cameras, lifted to the voxels around a car.

    Each camera sees 70 degrees, so most voxels are outside its view. The volume's depth is bins of
    distance, or 1 for plain image features.
    """
    right, down, ahead = identity_grid(voxels, device).unbind(-1)
    turn = torch.arange(shape[0], device=device).view(-1, 1, 1, 1) * (2 * math.pi / shape[0])
    distance = (ahead * turn.cos() + right * turn.sin()).clamp(min=1e-3)
    across = (right * turn.cos() - ahead * turn.sin()) / (0.7 * distance)
    across = across.where(distance > 1e-3, 10)  # What is behind a camera is outside its view.
    depth = 1.4 * distance - 1 if shape[2] > 1 else torch.zeros_like(distance)
    grid = torch.stack([across, down / (4 * distance), depth], -1)
    return torch.randn(*shape, device=device), grid


WORK: dict[str, Callable[..., VolumeAndGrid]] = {
    "colour table, 33³": colour_table,
    "colour table, 65³ at 4K": partial(colour_table, 65, (2160, 3840)),
    "bilateral grid": bilateral_grid,
    "rays": rays,
    "rotated scans, 1 channel": rotated_scans,
    "rotated scans, 4 channels": partial(rotated_scans, (2, 4, 96, 96, 96)),
    "cost volume": smooth_warp,
    "guide, smooth": partial(smooth_warp, (1, 32, 16, 64, 64)),
    "lifting from images": camera_lift,
    "lifting from frustums": partial(camera_lift, (6, 16, 48, 32, 88)),
}
"""Each kind at a size that people run. Call one with a `device`."""
FORMS = {
    "fp32": (torch.float32, torch.contiguous_format),
    "fp16": (torch.float16, torch.contiguous_format),
    "fp16, channels-last": (torch.float16, torch.channels_last_3d),
}


def time_warp(
    volume: torch.Tensor, grid: torch.Tensor, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Timings:
    """Of "torch", "labkit" and "one pass". Each must first be right.

    torch takes the grid only in the volume's type, so it is held to its own result on that. labkit
    keeps the fp32 grid, and is held to fp32 torch.
    """
    sample = partial(
        functional.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=False
    )
    exact, rounded = sample(volume.float(), grid), grid.to(volume.dtype)
    moved = volume.nbytes + grid.nbytes + exact.numel() * volume.itemsize
    traffic = torch.rand(moved // 8, device=volume.device)  # It is read, and as much is written.
    precision = "fp32" if volume.dtype == torch.float32 else "fp16"
    theirs = partial(sample, volume, rounded)
    ours = partial(grid_sample_5d, volume, grid, mode, padding_mode)
    contenders = {
        "torch": repeated_in_graph(theirs, theirs(), precision, 10),
        "labkit": repeated_in_graph(ours, exact, precision, 10),
        "one pass": repeated_in_graph(traffic.neg, -traffic, precision, 10),
    }
    for contender in contenders.values():
        if contender.comparison is not None:
            contender.comparison.require()
    return time_contenders(contenders, samples=10, warm_up=2)


def time_users_work() -> Iterator[tuple[str, str, Timings]]:
    """Each kind of work in each form of its volume."""
    for work, make in WORK.items():
        torch.manual_seed(0)
        volume, grid = make(device="cuda")
        for form, (dtype, memory_format) in FORMS.items():
            given = volume.to(dtype, memory_format=memory_format)
            yield work, form, time_warp(given, grid)
