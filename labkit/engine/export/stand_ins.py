"""Operators that ONNX lacks or gets wrong, written with others for the length of an export.

Each takes the arguments of torch's function of its name, and declines with NotImplemented.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.engine.export import scans
from labkit.engine.export.complex_pairs import atan2, in_pairs

_LARGEST_MATRIX = 16
_EXPERTS = "grouped_mm_fallback"  # An operator of transformers, whose own body reads values.
_RARE = ("out", "axis", "keepdims", "sorter")
_TRANSLATED = ("aten", "prims", "onnx", "onnx_symbolic", "quantized_decomposed", "torchvision")


class StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").removesuffix(".default"), kwargs or {}
        if kwargs.get("generator", True) is None:  # Only without it is there a translation.
            kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if name != _EXPERTS and (body := _body(func)):
            with self:
                return body(*args, **kwargs)
        result = in_pairs(func, name, args, kwargs)
        if result is NotImplemented and name in _STAND_INS and kwargs.keys().isdisjoint(_RARE):
            result = _STAND_INS[name](*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def _body(func: Any) -> Callable[..., Any] | None:
    """The Python kernel of a torch.library operator. A trace uses its symbolic instead."""
    op = getattr(func, "default", func)
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in _TRANSLATED:
        return None
    for key in () if torch.jit.is_tracing() else ("CPU", "CompositeExplicitAutograd", "CUDA"):
        if f"{op.name().replace('::', '/')}/{key}" in torch.library._impls:
            kernel = torch.library.get_kernel(op, "CUDA" if key == "CUDA" else "CPU")
            return partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))
    return None


def _count(stop: Any, like: Tensor) -> Tensor:
    return torch.arange(stop, device=like.device)


def _grouped_mm(
    input: Tensor, weight: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """A mixture of experts, whose rows are sorted by expert, with no size that the data decides.

    Each expert's rows are cut into blocks of one height, which at most doubles the arithmetic.
    """
    if (input.dim(), weight.dim()) != (2, 3) or bias is not None:
        return NotImplemented
    rows, experts, ends = input.shape[0], int(weight.shape[0]), offs.long()
    height, starts = (rows + experts - 1) // experts, F.pad(ends, (1, 0))[:-1]
    blocks = (ends - starts + height - 1) // height
    after = blocks.cumsum(0)
    shift = (after - blocks) * height - starts  # From an expert's row to its place in the blocks.
    block = _count(min(rows, 2 * experts) if type(rows) is int else 2 * experts, input)
    owner = (block[:, None] >= after[:-1]).sum(1)
    taken = (block * height - shift[owner])[:, None] + _count(height, input)
    products = input[taken.clamp(max=rows - 1)] @ weight[owner]
    row = _count(rows, input)
    result = products.flatten(0, 1)[row + shift[(row[:, None] >= ends[:-1]).sum(1)]]
    return result.to(out_dtype or input.dtype)


def _histc(input: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    values = input.reshape(-1, 1).float()
    if min == max:
        spread = (values.min() == values.max()).float()
        min, max = values.min() - spread, values.max() + spread
    place = ((values - min) * bins / (max - min)).long().clamp(max=bins - 1)
    inside = (values >= min) & (values <= max)
    return ((place == _count(bins, input)) & inside).sum(0).to(input.dtype)


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The exporter's overflows from 89 on."""
    return scans.logsumexp(torch.stack(torch.broadcast_tensors(input, other), -1), -1)


def _log_sigmoid(input: Tensor) -> Tensor:
    """The exporter's is -inf once the sigmoid rounds to 0."""
    return input.clamp(max=0) - (-input.abs()).exp().log1p()


def _surprise(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
    classes: bool = False,
    **deprecated: Any,
) -> Any:
    """Cross entropy from logits, which has that logarithm inside. It may average over `classes`."""
    if any(each is not None for each in deprecated.values()):
        return NotImplemented
    present = target if pos_weight is None else target * pos_weight
    loss = -present * _log_sigmoid(input) - (1 - target) * _log_sigmoid(-input)
    loss = loss if weight is None else loss * weight
    loss = loss.mean(-1) if classes else loss
    return loss if reduction == "none" else getattr(loss, reduction)()


def _kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    kept = [x.narrow(dim, k - 1, 1) for x in input.sort(dim)]
    picked: Any = [x if keepdim else x.squeeze(dim) for x in kept]
    return torch.return_types.kthvalue(picked)


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(input.flatten(), 0).values
    return torch.return_types.median(_kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim))


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    """The exporter fails on one bound that is an int beside one that is a float."""
    mixed = {type(min), type(max)} == {int, float}
    return input.clamp(float(min), float(max)) if mixed else NotImplemented


def _rsub(input: Tensor, other: Any) -> Any:
    """And on `1.0 - mask`."""
    mixed = type(other) is float and not input.is_floating_point()
    return other - input.to(torch.get_default_dtype()) if mixed else NotImplemented


def _on_integers(answer: Callable[[Tensor], Tensor], input: Tensor, **options: Any) -> Any:
    """ONNX rounds, and looks for NaN, only in floats."""
    whole = not (input.is_floating_point() or input.is_complex() or options)
    return answer(input) if whole else NotImplemented


def _cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A trace would leave booleans as they are."""
    return input.long().cumsum(*args, **kwargs) if input.dtype == torch.bool else NotImplemented


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """For a mean, the exporter takes the last value that goes to each place."""
    if reduce != "mean":
        return NotImplemented
    zeros = torch.zeros_like(input)
    sums, counts = (zeros.scatter_add(dim, index, x) for x in (src, torch.ones_like(src)))
    own = counts >= 0 if include_self else counts == 0
    rounding = None if input.is_floating_point() else "floor"
    return torch.div(torch.where(own, sums + input, sums), counts + own, rounding_mode=rounding)


def in_place(stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def write(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = stand_in(input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    return write


def _searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
) -> Any:
    """How many boundaries lie before each value."""
    if not torch.is_tensor(input):
        return NotImplemented
    before = torch.le if right or side == "right" else torch.lt
    boundaries = sorted_sequence if sorted_sequence.dim() == 1 else sorted_sequence[..., None, :]
    return before(boundaries, input[..., None]).sum(-1).to(torch.int32 if out_int32 else torch.long)


def _sort(kind: Any, *args: Any, stable: bool = False, **kwargs: Any) -> Any:
    """ONNX's TopK is stable as it is."""
    return kind(*args, **kwargs)


def _squeeze(input: Tensor, dim: Any = None, *more: int) -> Any:
    """ONNX refuses to squeeze an axis that is longer than one, which torch leaves alone."""
    kept = type(dim) is int and not more and input.dim() and type(input.shape[dim]) is int
    return input if kept and input.shape[dim] != 1 else NotImplemented


def _solve(A: Tensor, B: Tensor | None = None, *, left: bool = True) -> Any:
    """Gauss-Jordan elimination with pivoting. Without `B`, the inverse."""
    size = int(A.shape[-1])
    if size > _LARGEST_MATRIX or A.is_complex() or not left:
        return NotImplemented
    row = _count(size, A)[:, None]
    if B is None:
        B = (row == row.T).to(A.dtype)
    elif B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return _solve(A, B[..., None])[..., 0]
    zeros = torch.zeros_like(A[..., :1]) + torch.zeros_like(B[..., :1])  # They broadcast batches.
    both = torch.cat([A + zeros, B + zeros], -1)
    for i in range(size):
        best = row == torch.where(row >= i, both[..., i, None].abs(), -1).argmax(-2, keepdim=True)
        pivot = torch.where(best, both, 0).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., i, None]
        both = torch.where(best, both[..., i, None, :], both)
        both = torch.where(row == i, pivot, both - both[..., i, None] * pivot)
    return both[..., size:]


def _solve_ex(name: str, *args: Any, check_errors: bool = False, **kwargs: Any) -> Any:
    """Its `info` is 1 for any matrix without an inverse, where torch's counts to the pivot."""
    if (result := _solve(*args, **kwargs)) is NotImplemented:
        return result
    singular = ~_solve(args[0]).isfinite().all((-2, -1))
    return getattr(torch.return_types, name)((result, singular.int()))


def _cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Any:
    if p == 2:  # The only one that the exporter gets right.
        return NotImplemented
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


def _copysign(input: Tensor, other: Any) -> Tensor:
    other = torch.as_tensor(other).to(input)
    return torch.where((other < 0) | (1 / other < 0), -input.abs(), input.abs())


def _ignoring_nan(beats: Any, input: Tensor, other: Tensor) -> Tensor:
    return torch.where(beats(input, other) | (other != other), input, other)


def _adaptive_pool(
    axes: int, mean: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """torch's own export keeps the example's windows. Here they are made from the size."""
    counts = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    sizes = zip(input.shape[-axes:], counts, strict=True)
    pooled = [(axis, n, bins) for axis, (n, bins) in enumerate(sizes, -axes) if bins is not None]
    whole = [type(bins) is int and bins == 1 for _, _, bins in pooled]
    even = [type(n) is type(bins) is int and n % bins == 0 for _, n, bins in pooled]
    if return_indices or (mean and (all(whole) or all(even))):
        return NotImplemented
    for axis, size, bins in pooled:
        place, window = _count(size, input)[:, None], _count(bins, input)
        inside = ((place + 1) * bins > window * size) & (place * bins < (window + 1) * size)
        input = input.movedim(axis, -1)
        shares = (inside / inside.sum(0)).to(input.dtype)
        if mean and type(size) is int:
            input = input @ shares
        elif mean:  # TensorRT-RTX gets that product wrong at some sizes of a range.
            input = (input[..., None] * shares).sum(-2)
        else:
            input = torch.where(inside, input[..., None], -math.inf).amax(-2)
        input = input.movedim(-1, axis)
    return input


def _average_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The exporter ignores a divisor, such as the 1 that makes a sum."""
    if divisor_override is None or ceil_mode:
        return NotImplemented
    mean = getattr(F, f"avg_pool{axes}d")(input, kernel_size, stride or kernel_size, padding)
    return mean * (int(np.broadcast_to(kernel_size, axes).prod()) / divisor_override)


def _interpolate(input: Tensor, size: Any = None, mode: str = "", **_: Any) -> Any:
    pools = mode == "area" and size is not None
    return _adaptive_pool(input.dim() - 2, True, input, size) if pools else NotImplemented


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Each chosen place counts those before it, so that no size depends on the data."""
    chosen = mask + torch.zeros_like(input, dtype=torch.long)
    taken = F.pad(source.flatten(), (1, 0))[chosen.flatten().cumsum(0)]
    return torch.where(mask, taken.reshape(chosen.shape), input)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """A transposed convolution with the windowed waves, over one with the window's square."""
    if return_complex:
        return NotImplemented
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    parts = torch.cat([input.real[..., :bins, :], input.imag[..., :bins, :]], -2)
    waves = np.fft.irfft(np.vstack([np.eye(bins), 1j * np.eye(bins)]), n_fft)
    waves *= math.sqrt(n_fft) if normalized else 1
    window = parts.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = F.pad(window, (spare // 2, spare - spare // 2))
    kernels = torch.from_numpy(waves.astype(np.float32)).to(parts) * window
    frames = parts.reshape(-1, 2 * bins, parts.shape[-1])
    summed = F.conv_transpose1d(frames, kernels[:, None], stride=hop)
    weight = F.conv_transpose1d(
        torch.ones_like(frames[:1, :1]), window[None, None] ** 2, stride=hop
    )
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    wave = summed[:, 0, kept] / weight[:, 0, kept]
    wave = wave if length is None else F.pad(wave, (0, length - wave.shape[-1]))
    return wave if input.dim() == 3 else wave[0]


_STAND_INS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_grouped_mm", _EXPERTS), _grouped_mm),
    **dict.fromkeys(("inverse", "linalg_inv", "linalg_solve"), _solve),
    **{name: partial(_solve_ex, name) for name in ("linalg_inv_ex", "linalg_solve_ex")},
    **{f"adaptive_avg_pool{n}d": partial(_adaptive_pool, n, True) for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": partial(_adaptive_pool, n, False) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (2, 3)},
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), partial(_on_integers, torch.clone)),
    **dict.fromkeys(("isinf", "isnan"), partial(_on_integers, lambda x: x != x)),
    "isfinite": partial(_on_integers, lambda x: x == x),
    "__rsub__": _rsub,
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "argsort": partial(_sort, torch.argsort),
    **dict.fromkeys(("atan2", "arctan2"), atan2),
    "binary_cross_entropy_with_logits": _surprise,
    "cdist": _cdist,
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "copysign": _copysign,
    "cummax": partial(scans.extreme, torch.return_types.cummax, torch.amax),
    "cummin": partial(scans.extreme, torch.return_types.cummin, torch.amin),
    "cumprod": scans.cumprod,
    "cumsum": _cumsum,
    "fmax": partial(_ignoring_nan, torch.ge),
    "fmin": partial(_ignoring_nan, torch.le),
    "histc": _histc,
    "hypot": lambda input, other: (input * input + other * other).sqrt(),
    "interpolate": _interpolate,
    "istft": _istft,
    "kthvalue": _kthvalue,
    "log_sigmoid": _log_sigmoid,
    "logaddexp": _logaddexp,
    "logcumsumexp": scans.logcumsumexp,
    "masked_scatter": _masked_scatter,
    "masked_select": lambda input, mask: operator.getitem(*torch.broadcast_tensors(input, mask)),
    "median": _median,
    "multilabel_soft_margin_loss": partial(_surprise, classes=True),
    "scatter_reduce": _scatter_reduce,
    "scatter_reduce_": in_place(_scatter_reduce),
    "searchsorted": _searchsorted,
    "sort": partial(_sort, torch.sort),
    "squeeze": _squeeze,
}
