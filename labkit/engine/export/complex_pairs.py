"""Operators on complex tensors, as operators on their real and imaginary parts.

The exporter knows how to make and split a complex tensor, and little else.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

_MOVING = {
    *("chunk", "contiguous", "cumsum", "expand", "expand_as", "flatten", "gather", "getitem"),
    *("index_select", "movedim", "narrow", "new_zeros", "pad", "repeat", "repeat_interleave"),
    *("reshape", "select", "split", "squeeze", "tile", "unbind", "unflatten", "unsqueeze"),
    *("view", "zeros", "zeros_like"),
}
# In these a real operand counts too, with an imaginary part of zero.
_JOINING = {"add", "cat", "radd", "rsub", "setitem", "stack", "sub", "to", "where"}
_PRODUCTS = {"bmm", "einsum", "matmul", "mm", "mul", "outer", "rmul"}


def in_pairs(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """NotImplemented if nothing is complex, or the operator is none of those above."""
    leaves, layout = pytree.tree_flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if _is_complex(leaf)]
    if not places:
        return NotImplemented
    name = name[2:-2] if name.startswith("__") else name

    def on(*parts: int) -> Any:
        """With the real (0) or imaginary (1) part of each complex operand."""
        chosen = {i: _part(leaves[i], part) for i, part in zip(places, parts, strict=True)}
        own, named = pytree.tree_unflatten(
            [chosen.get(*each) for each in enumerate(leaves)], layout
        )
        return func(*own, **named)

    if name in _JOINING:
        numbers = name not in ("cat", "stack", "setitem", "to")  # There they are axes or indices.
        for i, leaf in enumerate(leaves[: len(pytree.tree_leaves(args))]):
            real = leaf.is_floating_point() if torch.is_tensor(leaf) else type(leaf) in (int, float)
            places += [i] if real and (numbers or torch.is_tensor(leaf)) else []
    if name in _MOVING | _JOINING or (name in _PRODUCTS and len(places) == 1):
        real, imaginary = on(*[0] * len(places)), on(*[1] * len(places))
        return real if real is None else pytree.tree_map(torch.complex, real, imaginary)
    if name in _PRODUCTS and len(places) == 2:
        return torch.complex(on(0, 0) - on(1, 1), on(0, 1) + on(1, 0))
    if name == "conj":
        return torch.complex(args[0].real, -args[0].imag)
    if name == "exp":
        return torch.polar(args[0].real.exp(), args[0].imag)
    if name in ("pow", "square", "sqrt", "sgn", "log", "angle"):
        return _in_polar_form(name, *args, *kwargs.values())
    if name in ("div", "truediv"):
        real, imaginary = (_part(args[1], part) for part in (0, 1))
        size = real**2 + imaginary**2
        a, b = _part(args[0], 0) / size, _part(args[0], 1) / size
        return torch.complex(a * real + b * imaginary, b * real - a * imaginary)
    return NotImplemented


def atan2(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The exporter's is -pi on the negative axis, where a spectrum's first bin may lie.

    A trace's is NaN on silence.
    """
    silent = (input == 0) & (other == 0)
    angle = torch.atan2(input, torch.where(silent, (1 / other).sign(), other))
    return torch.where((input == 0) & (1 / input > 0), angle.abs(), angle)


def _in_polar_form(name: str, z: Any, power: Any = None) -> Any:
    """As when a spectrum is compressed."""
    if _is_complex(power) or not torch.is_tensor(z):
        return NotImplemented
    size, angle = z.abs(), atan2(z.imag, z.real)
    if name == "angle":
        return angle
    if name == "log":
        return torch.complex(size.log(), angle)
    if name == "sgn":
        return torch.polar(size.sign(), angle)
    power = {"square": 2, "sqrt": 0.5}.get(name, power)
    return torch.polar(size**power, angle * power)


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if torch.is_tensor(value) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def _part(value: Any, imaginary: int) -> Any:
    if isinstance(value, torch.dtype):
        return value.to_real()
    if torch.is_tensor(value) and not value.is_complex():
        return torch.zeros_like(value) if imaginary else value
    return value.imag if imaginary else value.real
