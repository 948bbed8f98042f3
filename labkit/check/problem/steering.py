"""Making torch draw the noise, and settle the near-ties, as its exported graph does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.check.problem.workdir import Feeds
from labkit.graph.noise import NOISE

_DRAWING = {"rand", "rand_like", "randn", "randn_like"}


class Steering(TorchDispatchMode):
    """Each draw gets the next of the graph's noise inputs.

    `evidence` are the floats that the graph makes its choices by. A result within `limit` of one
    is replaced by it, and of equal values the earlier wins, so that torch chooses alike.
    """

    def __init__(self, feeds: Feeds, evidence: Sequence[np.ndarray], limit: float) -> None:
        super().__init__()
        self.noise = [array for name, array in feeds.items() if name.startswith(NOISE)]
        self.evidence, self.limit = [torch.tensor(array) for array in evidence], limit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _DRAWING and self.noise:
            result.copy_(torch.tensor(np.resize(self.noise.pop(0), result.shape)))
        if self.evidence and (earlier_first := _STABLE.get(func)):
            return earlier_first(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_floating_point():
            sized = (x for x in self.evidence if x.numel() == result.numel())
            alike = (x.to(result).reshape(result.shape) for x in sized)
            if close := [x for x in alike if self._is_close(result, x)]:
                nearest = min(close, key=lambda x: (x - result).nan_to_num().abs().sum().item())
                return result.copy_(nearest) if name.endswith("_") else nearest.clone()
        return result

    def _is_close(self, ours: torch.Tensor, its: torch.Tensor) -> bool:
        usual = its.abs().clamp(max=1).mean().nan_to_num().item()  # A mask's -1e9 excuses nothing.
        return torch.allclose(ours, its, self.limit, self.limit * usual)


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False) -> Any:
    return x.sort(dim=dim, descending=descending, stable=True)


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Any:
    return tuple(each.narrow(dim, 0, k) for each in _sort(x, dim, largest))


_STABLE: dict[Any, Any] = {torch.ops.aten.sort.default: _sort, torch.ops.aten.topk.default: _topk}
