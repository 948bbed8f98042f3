"""Calls that the older exporter gets wrong for some values, written with those it gets right.

Each takes the arguments of torch's function of its name, and declines with NotImplemented.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils._pytree import tree_leaves

from labkit.engine.export.stand_ins import in_place
from labkit.engine.export.trace_values import is_length_of


def _padded(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: Any
) -> tuple[Tensor, Tensor]:
    """Its own pads with 0 to the length before packing, and gives the lengths as int32."""
    rows, lengths = torch._pad_packed_sequence(data, batch_sizes, False, 0.0, len(batch_sizes))
    lengths = lengths.long()
    if is_length_of(length, batch_sizes):
        length = lengths.max()
    steps = torch.arange(length, device=rows.device)
    rows = rows.index_select(0, steps.clamp(max=rows.shape[0] - 1))
    rows = torch.where((steps[:, None] < lengths.to(rows.device))[..., None], rows, padding)
    return rows.transpose(0, 1) if batch_first else rows, lengths


def _from_list(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """It would take a list of tensors for a constant."""
    leaves = tree_leaves(data) if isinstance(data, list | tuple) else []
    if not any(map(torch.is_tensor, leaves)):
        return NotImplemented
    dtype = dtype or reduce(torch.promote_types, (torch.as_tensor(x).dtype for x in leaves))

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(stacked, item)))
        return torch.as_tensor(item).to(device or "cpu", dtype).reshape(())

    return stacked(data)


def _new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return _from_list(data, dtype or like.dtype, device or like.device)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """Of an index that comes twice, it would add only the last row."""
    along = [-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())]
    return input.scatter_add(dim, index.long().reshape(along).expand_as(source), source * alpha)


def _index_put(
    input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Any:
    """As in index_add, it would add only the last value that goes to each place."""
    if not (accumulate and any(map(_is_index, indices))):
        return NotImplemented
    places = torch.arange(input.numel(), device=input.device).reshape_as(input)
    places = places[_from_the_start(places, indices)]
    sums = input.flatten().scatter_add(0, places.flatten(), values.expand_as(places).flatten())
    return sums.reshape_as(input)


def _getitem(input: Tensor, indices: Any) -> Any:
    """It joins several tensors of indices into one, in which a negative one is another place."""
    several = isinstance(indices, tuple) and sum(map(_is_index, indices)) > 1
    return input[_from_the_start(input, indices)] if several else NotImplemented


def _from_the_start(input: Tensor, indices: Sequence[Any]) -> tuple[Any, ...]:
    widths = [0 if each is None or each is ... else _axes_taken(each) for each in indices]
    axis, positive = 0, []
    for each, width in zip(indices, widths, strict=True):
        positive.append(each + (each < 0) * input.shape[axis] if _is_index(each) else each)
        axis += input.dim() - sum(widths) if each is ... else width
    return tuple(positive)


def _axes_taken(index: Any) -> int:
    return index.dim() if torch.is_tensor(index) and index.dtype == torch.bool else 1


def _is_index(index: Any) -> bool:
    return torch.is_tensor(index) and index.dim() > 0 and index.dtype in (torch.int, torch.long)


def _floor_divide(input: Any, other: Any) -> Tensor:
    """It would round a negative quotient up."""
    return torch.div(input, other, rounding_mode="floor")


def _on_truths(test: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Its `any` adds the numbers up, so that -1 and 1 cancel."""
    kept = input.dtype in (torch.bool, torch.uint8)
    return NotImplemented if kept else test(input != 0, *args, **kwargs)


def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """It ignores the threshold."""
    if threshold >= 20:
        return NotImplemented
    return torch.where(input * beta > threshold, input, softplus(input, beta))


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n != 1 or input.dtype == torch.bool:
        return NotImplemented
    joined = torch.cat([x for x in (prepend, input, append) if x is not None], dim).movedim(dim, -1)
    return (joined[..., 1:] - joined[..., :-1]).movedim(-1, dim)


IN_A_TRACE: dict[str, Callable[..., Any]] = {
    "__getitem__": _getitem,
    "_pad_packed_sequence": _padded,
    "__rfloordiv__": lambda divisor, number: _floor_divide(number, divisor),
    **{each.__name__: partial(_on_truths, each) for each in (torch.all, torch.any)},
    "diff": _diff,
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    "index_add": _index_add,
    "index_add_": in_place(_index_add),
    "index_put": _index_put,
    "index_put_": in_place(_index_put),
    "new_tensor": _new_tensor,
    "softplus": _softplus,
    **dict.fromkeys(("tensor", "as_tensor", "asarray"), _from_list),
}
