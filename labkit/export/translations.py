"""The torch operators whose usual export computes something else."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnxscript import INT64
from onnxscript import opset18 as op


def _antialiased(mode: str) -> Callable[..., Any]:
    """torch's exporter drops `scale_factor`, which moves every pixel unless the size is whole."""

    def resize(
        x: Any,
        size: INT64,
        align_corners: bool,
        scale_h: float | None = None,
        scale_w: float | None = None,
    ) -> Any:
        scales: Any = None
        sizes: Any = None
        if scale_h and scale_w and not align_corners:
            exact = np.array([1, 1, scale_h, scale_w])
            rounded = exact.astype(np.float32)  # Upwards, or a size could lose its last pixel.
            rounded = np.where(rounded < exact, np.nextafter(rounded, np.float32("inf")), rounded)
            scales = op.Constant(value_floats=rounded.tolist())
        else:
            last: Any = op.Cast(size, to=INT64.dtype)
            sizes = op.Concat(op.Shape(x, end=2), last, axis=0)
        return op.Resize(
            *(x, None, scales, sizes),
            mode=mode,
            antialias=1,
            exclude_outside=1,
            cubic_coeff_a=-0.5,
            coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
        )

    return resize


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten._upsample_bilinear2d_aa.default: _antialiased("linear"),
    torch.ops.aten._upsample_bicubic2d_aa.default: _antialiased("cubic"),
}
