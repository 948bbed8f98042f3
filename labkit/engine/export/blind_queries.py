"""Queries that a mask leaves no key, as left padding does. torch gives them zeros, ONNX a mean.

Zeroing them costs a kernel in each layer, so that is exported only where it can show in a result.
"""

import math
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from labkit.engine.export.state import Tensors, Watch

_LAYERS_TRIED = 8


class Filling(TorchFunctionMode):
    """Attention gives such a query this `value`. With `most`, it raises if so many have none."""

    def __init__(self, value: float, most: int | None = None) -> None:
        super().__init__()
        self.value, self.most = value, most

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func is not F.scaled_dot_product_attention:
            return result
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        keys = mask > -math.inf if mask is not None and mask.is_floating_point() else mask
        seeing = None if keys is None else keys.any(-1, keepdim=True)
        if self.most is not None:
            if self.most == 0:
                raise LookupError("every query has a key")
            self.most = self.most - 1 if seeing is None or seeing.all() else None
        return result if seeing is None else torch.where(seeing, result, self.value)


def they_show(watch: Watch, inputs: Tensors) -> bool:
    """On the example, or once its masks have padding at the start."""
    some_padding = any(not (x.is_floating_point() or x.all()) for x in inputs.values())
    if some_padding and _show(watch, inputs):
        return True
    padded = {name: F.pad(x[..., 1:], (1, 0)) for name, x in inputs.items() if _may_be_a_mask(x)}
    with suppress(Exception):  # The model may take no such mask.
        return bool(padded) and _show(watch, {**inputs, **padded})
    return False


def _may_be_a_mask(x: torch.Tensor) -> bool:
    return x.dim() > 1 and x.shape[-1] > 1 and bool(x.any() and ((x == 0) | (x == 1)).all())


def _show(watch: Watch, inputs: Tensors) -> bool:
    with suppress(LookupError):
        marked = watch.peek(inputs, filling := Filling(1, _LAYERS_TRIED))
        return filling.most is None and not all(map(torch.equal, marked, watch.peek(inputs)))
    return False
