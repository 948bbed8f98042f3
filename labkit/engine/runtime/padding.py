"""Serving a call from a larger shape that is ready, and a batch past the range in pieces."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from labkit.base.records.bundle import FreeAxis
from labkit.base.shapes import Shape, within

Run = Callable[[dict[str, Any]], dict[str, torch.Tensor]]
Step = tuple[FreeAxis, int, int]
"""An axis, its size in the call, and its size in the shape that is ready."""


class Padding:
    """Calls a function at the smallest of the `ready` shapes that holds the inputs, if any."""

    def __init__(
        self,
        axes: Sequence[FreeAxis],
        ranges: Mapping[str, Any],
        ready: Sequence[Mapping[str, Sequence[int]]],
        device: torch.device,
    ) -> None:
        self._axes, self._ranges, self._device = axes, ranges, device
        self._ready = sorted(ready, key=lambda shapes: sum(map(math.prod, shapes.values())))
        self._rows = next((axis for axis in axes if axis.splits), None)
        self._steps = lru_cache(4096)(self._find_steps)

    def __call__(self, run: Run, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        steps = self._steps(*[getattr(tensors[name], "shape", ()) for name in self._ranges])
        if steps is None:
            return self._in_pieces(run, tensors)
        padded = dict(tensors)
        for axis, _, size in steps:
            for name, index in axis.inputs.items():
                tensor = torch.as_tensor(padded[name], device=self._device)
                padded[name] = at_size(tensor, index, size, axis.fills.get(name))
        outputs = run(padded)
        for axis, own, _ in steps:
            for name, indices in axis.outputs.items():
                for index in indices:
                    outputs[name] = outputs[name].narrow(index, 0, own)
        return {name: x.contiguous() for name, x in outputs.items()} if steps else outputs

    def _find_steps(self, *given: Shape) -> list[Step] | None:
        """None for too many rows. A call that no shape holds goes on as it is, or to its error."""
        shapes = dict(zip(self._ranges, map(tuple, given), strict=True))
        if any(len(shape) != len(self._ranges[name][0]) for name, shape in shapes.items()):
            return []
        own = [(axis, size) for axis in self._axes if (size := axis.size_in(shapes))]
        if any(axis is self._rows and size > self._ends(axis)[2] for axis, size in own):
            return None
        if all(within(shape, self._ranges[name]) for name, shape in shapes.items()):
            for ready in self._ready:
                steps = [(axis, size, axis.size_in(ready)) for axis, size in own]
                steps = [(axis, size, larger) for axis, size, larger in steps if size < larger]
                padded = shapes
                for axis, _, larger in steps:
                    padded = axis.resized(padded, larger)
                if all(tuple(shape) == padded[name] for name, shape in ready.items()):
                    return steps
        return []

    def _ends(self, axis: FreeAxis) -> list[int]:
        name, index = next(iter(axis.inputs.items()))
        return [shape[index] for shape in self._ranges[name]]

    def _in_pieces(self, run: Run, tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        """A last piece that is too short for the range takes rows from the one before."""
        assert self._rows is not None
        fewest, _, most = self._ends(self._rows)
        count, pieces = len(tensors[next(iter(self._rows.inputs))]), []
        for start in range(0, count, most):
            again = max(0, fewest - (count - start))
            rows = {n: tensors[n][start - again : start + most] for n in self._rows.inputs}
            pieces.append({name: x[again:] for name, x in self(run, tensors | rows).items()})
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def at_size(tensor: torch.Tensor, axis: int, size: int, fill: int | None = None) -> torch.Tensor:
    """Cropped; or extended by `fill`, or else by its last slice, which is a sound input too."""
    own = tensor.shape[axis]
    if fill is not None or not own:
        after = [0, 0] * (tensor.dim() - 1 - axis)
        return torch.constant_pad_nd(tensor, [*after, 0, size - own], fill or 0)
    return tensor.index_select(axis, _repeating_the_last(own, size, tensor.device))


@lru_cache(1024)
def _repeating_the_last(own: int, size: int, device: torch.device) -> torch.Tensor:
    """Made on the host, so that it is whole before any stream reads it."""
    with torch.inference_mode(False):
        return torch.arange(size).clamp(max=own - 1).to(device)
