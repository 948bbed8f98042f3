"""Sampling grids for volumes, at the two extremes that a cache can meet."""

from collections.abc import Sequence

import torch
from torch.nn import functional


def random_grid(shape: Sequence[int], device: str = "cpu") -> torch.Tensor:
    """For a volume of this shape, as many points as it has voxels, anywhere in it."""
    return torch.rand(shape[0], *shape[2:], 3, device=device) * 2 - 1


def smooth_grid(shape: Sequence[int], device: str = "cpu") -> torch.Tensor:
    """The identity, plus a tenth of a 4×4×4 normal field that is stretched over the volume."""
    unmoved = torch.eye(3, 4, device=device).expand(shape[0], 3, 4)
    field = torch.randn(shape[0], 3, 4, 4, 4).to(device)  # The same field on every device.
    shift = functional.interpolate(field, tuple(shape[2:]), mode="trilinear")
    identity = functional.affine_grid(unmoved, list(shape), align_corners=False)
    return (identity + 0.1 * shift.permute(0, 2, 3, 4, 1)).contiguous()
