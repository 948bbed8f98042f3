"""Running results along an axis, of which ONNX has only the sum."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With a window of 2, the twenty rounds of a dynamic axis hang TensorRT's builder.
_WINDOW, _LONGEST = 16, 2**20


def _scan(input: Tensor, dim: int, reduce: Callable[..., Tensor], neutral: Any = None) -> Tensor:
    """Each round reduces results of the last that lie side by side, and so reaches further back.

    Without a `neutral` value, the first one stands for those before it.
    """
    values, size, reach = input.movedim(dim, -1), input.shape[dim], 1
    if isinstance(size, torch.SymInt):
        torch._check(size <= _LONGEST)
    longest = size if type(size) is int else _LONGEST
    while reach < longest:
        back = torch.arange(0, min(_WINDOW * reach, longest), reach, device=input.device)
        places = torch.arange(size, device=input.device)[:, None] - back
        window = values[..., places.clamp(min=0)]
        values = reduce(window if neutral is None else torch.where(places < 0, neutral, window), -1)
        reach *= _WINDOW
    return values.movedim(-1, dim)


def extreme(kind: Any, reduce: Callable[..., Tensor], input: Tensor, dim: int) -> Any:
    """cummax and cummin. The index is the last place at which the input was the extreme so far."""
    values = _scan(input.int() if input.dtype == torch.bool else input, dim, reduce).to(input.dtype)
    places = torch.ones_like(input, dtype=torch.long).cumsum(dim) - 1
    return kind((values, _scan(torch.where(input == values, places, 0), dim, torch.amax)))


def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    values = input.to(dtype or (input.dtype if input.is_floating_point() else torch.long))
    return _scan(values, dim, torch.prod, 1)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The exporter's loses the sums that are far below the last."""
    return _scan(input, dim, logsumexp, -math.inf)


def logsumexp(input: Tensor, dim: int) -> Tensor:
    most = input.amax(dim, keepdim=True)
    most = torch.where(most.abs() < math.inf, most, 0)
    return (input - most).exp().sum(dim).log() + most.squeeze(dim)
