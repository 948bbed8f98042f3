"""ONNX's common operators as torch functions, which take a node's inputs and then its attributes.

A parameter that is named in SIZES gets numbers in place of a tensor. A function raises
NotImplementedError for a form that it lacks, and has no parameter for an attribute that it lacks.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.nn import functional

Numbers = list[int]
SIZES = {"axes", "ends", "k", "pads", "scales", "shape", "sizes", "split", "starts", "steps"}
SIZES |= {"most", "overlap", "least_score"}
_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_MOST_BOXES = 1 << 14  # Each pair of them gets a number.
_MOST_PASSES = 16  # Each waits for the GPU, so for more ONNX Runtime is the faster.
_CODES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.float8_e4m3fn: (-448, 448)}


def _only(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _padded(x: Tensor, pads: Numbers, value: float = 0, mode: str = "constant") -> Tensor:
    """ONNX lists what comes before each of the last axes, and then what comes after."""
    rank = len(pads) // 2
    pairs = [pads[axis + after] for axis in reversed(range(rank)) for after in (0, rank)]
    return functional.pad(x, pairs, mode, value) if any(pads) else x


def _pad(
    x: Tensor, pads: Numbers, value: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    _only(mode == "constant" and min(pads, default=0) >= 0)
    return _padded(x, pads, 0 if value is None else value.item())


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Numbers | int = 1,
    pads: Numbers = [],  # noqa: B006
    dilations: Numbers | int = 1,
    group: int = 1,
    kernel_shape: object = None,
    auto_pad: str = "NOTSET",
) -> Tensor:
    _only(auto_pad == "NOTSET" and x.ndim <= 5)
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return convolve(_padded(x, pads), weight, bias, strides, 0, dilations, group)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Numbers,
    strides: Numbers | int = 1,
    pads: Numbers = [],  # noqa: B006
    dilations: Numbers | int = 1,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    _only(auto_pad == "NOTSET" and not ceil_mode and x.is_floating_point())
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(_padded(x, pads, -math.inf), kernel_shape, strides, 0, dilations)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return product if c is None else product + beta * c


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    _only(not training_mode)
    scale, bias, mean, variance = statistics
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        _only(x.numel() and (axes or not noop_with_empty_axes))
        _only(x.is_floating_point() or function in (torch.amax, torch.amin, torch.sum))
        return function(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)

    return reduced


def _product(x: Tensor, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    _only(not noop_with_empty_axes)
    return x.prod().to(x.dtype).reshape([1] * x.ndim if keepdims else [])


def _top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal values the earlier comes first, which torch.topk does not promise."""
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [each.narrow(axis, 0, k[0]) for each in ordered]


def _reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(shape)])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, axes: Numbers | int) -> Tensor:
    listed = axes if isinstance(axes, list) else [axes]
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(listed)) for axis in listed), x)


def _split(x: Tensor, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    _only(split or num_outputs)
    return x.split(split or math.ceil(x.shape[axis] / num_outputs), axis)


def _slice(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Tensor:
    _only(all(step > 0 for step in steps or ()))
    parts = [slice(None)] * x.ndim
    for index, axis in enumerate(axes or range(len(starts))):
        part = slice(starts[index], ends[index], steps[index] if steps else 1)
        parts[axis] = slice(*part.indices(x.shape[axis]))
    return x[tuple(parts)]


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """A single index would be read by the host, which waits for it."""
    axis %= x.ndim
    before: list[Any] = [slice(None)] * axis
    rows = x[(*before, indices.reshape(-1))]
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    _only(not batch_dims)
    return x[indices.unbind(-1)]


def _resize(
    x: Tensor,
    roi: object = None,
    scales: list[float] | None = None,
    sizes: Numbers | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    **others: Any,
) -> Tensor:
    """Only by whole factors, at which torch and ONNX place every pixel alike."""
    _only(x.ndim > 2 and x.numel() and not others.get("antialias") and "axes" not in others)
    _only(others.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    factors = scales or [new / old for new, old in zip(sizes or (), x.shape, strict=True)]
    _only(factors[:2] == [1, 1] and all(factor % 1 == 0 for factor in factors))
    how = coordinate_transformation_mode
    if mode == "nearest":
        _only((how, nearest_mode) == ("asymmetric", "floor"))
        return functional.interpolate(x, scale_factor=factors[2:])
    _only(mode == "linear" and how in ("half_pixel", "align_corners"))
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
    return functional.interpolate(x, None, factors[2:], mode, how == "align_corners")


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    _only(x.ndim == 4 or (x.ndim == 5 and mode != "cubic"))
    common = torch.promote_types(x.dtype, grid.dtype)  # Never round the grid to the source.
    how = _MODES.get(mode, mode), padding_mode, bool(align_corners)
    return functional.grid_sample(x.to(common), grid.to(common), *how).to(x.dtype)


def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Any = 0,
    overlap: Any = 0,
    least_score: Any = -math.inf,
    *,
    center_point_box: int = 0,
) -> Tensor:
    _only(not center_point_box and 0 < math.prod(scores.shape[:2]) <= _MOST_PASSES)
    most, overlap, least_score = (
        x[0] if isinstance(x, list) else x for x in (most, overlap, least_score)
    )
    picks = []
    for image, label in product(*map(range, scores.shape[:2])):
        best, order = scores[image, label].sort(descending=True, stable=True)
        order = order[best > least_score]
        kept = order[_uncovered(boxes[image, order], overlap)][:most]
        picks.append(torch.stack([kept * 0 + image, kept * 0 + label, kept], 1))
    return torch.cat(picks)


def _uncovered(boxes: Tensor, overlap: float) -> Tensor:
    """A box is kept if no better one that is kept covers it. A few rounds settle all at once."""
    _only(len(boxes) <= _MOST_BOXES)
    corners = boxes.float().reshape(-1, 2, 2).permute(2, 1, 0)
    low, high = corners.amin(1), corners.amax(1)
    sides = torch.minimum(high[:, None], high[..., None]) - torch.maximum(
        low[:, None], low[..., None]
    )
    shared, area = sides.clamp_(min=0).prod(0), (high - low).prod(0)
    covers = (shared / (area + area[:, None] - shared) > overlap).tril_(-1)
    kept = boxes.new_ones(len(boxes), dtype=torch.bool)
    while not torch.equal(kept, uncovered := ~(covers & kept).any(1)):
        kept = uncovered
    return kept


def _along(x: Tensor, scale: Tensor, axis: int) -> Tensor:
    return scale.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.numel() > 1 else scale


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    _only(zero is not None and zero.dtype in _CODES)
    assert zero is not None
    steps = x / _along(x, scale, axis)
    steps = steps if zero.is_floating_point() else steps.round() + _along(x, zero, axis)
    return steps.clamp(*_CODES[zero.dtype]).to(zero.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    steps = x.float() if zero is None else x.float() - _along(x, zero.float(), axis)
    return (steps * _along(x, scale, axis)).to(scale.dtype)


def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    _only(not ir.DataType(to).name.startswith("FLOAT8"))
    return x.to(to_torch_dtype(ir.DataType(to)))


def _filled(shape: Numbers, *, value: Any = None) -> Tensor:
    return (torch.zeros(()) if value is None else torch.tensor(value.numpy().flat[0])).expand(shape)


_ALIKE: tuple[str, ...] = ("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "IsNaN")
_ALIKE += ("Less", "Log", "MatMul", "Where")
_ALIKE += ("Mul", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Sqrt", "Sub", "Tanh")
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _ALIKE},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "ArgMax": lambda x, *, axis=0, keepdims=1: x.argmax(axis, bool(keepdims)),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _filled,
    "Conv": _conv,
    "CumSum": lambda x, axes: x.cumsum(axes[0] if isinstance(axes, list) else axes, dtype=x.dtype),
    "DequantizeLinear": _dequantize,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda x, at, *, axis=0: x.gather(axis, at.long() + x.shape[axis] * (at < 0)),
    "GatherND": _gather_nd,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "GridSample": _grid_sample,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "NonMaxSuppression": _suppress,
    "NonZero": lambda x: torch.atleast_1d(x).nonzero().T,
    "Pad": _pad,
    "Pow": lambda x, exponent: x.pow(exponent).to(x.dtype),
    "QuantizeLinear": _quantize,
    "Range": lambda *three: torch.arange(*(x.item() for x in three), dtype=three[0].dtype),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _product,
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": lambda x, at, updates: x.index_put(at.unbind(-1), updates),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
