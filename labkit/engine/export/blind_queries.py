"""Queries that a mask leaves no key, as left padding does. torch gives them zeros, ONNX a mean.

Zeroing them costs a kernel in each layer, so that is exported only where it shows in a result.
"""

from contextlib import suppress
from typing import Any

import torch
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
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return result
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        seeing = mask.any(-1, keepdim=True) if getattr(mask, "dtype", None) == torch.bool else None
        if self.most is not None:
            if self.most == 0:
                raise LookupError("every query has a key")
            self.most = self.most - 1 if seeing is None or seeing.all() else None
        return result if seeing is None else torch.where(seeing, result, self.value)


def they_show(watch: Watch, inputs: Tensors) -> bool:
    if any(not (x.is_floating_point() or x.all()) for x in inputs.values()):  # It may be a mask.
        with suppress(LookupError):
            marked = watch.peek(inputs, filling := Filling(1, _LAYERS_TRIED))
            return filling.most is None and not all(map(torch.equal, marked, watch.peek(inputs)))
    return False
