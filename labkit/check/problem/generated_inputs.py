"""Generated inputs: plausible sizes and values for a model whose user gave none."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from labkit.base.shapes import Shape
from labkit.check.problem.limits import MOST_INPUT_BYTES, require_size
from labkit.check.problem.workdir import Feeds
from labkit.errors import UsageError
from labkit.graph.expressions import constant_input

# For an image's side, and for any other axis but the first. They are tried in turn.
DEFAULT_SIZES = ((224, 128), (256, 16), (32, 1))
# None is a standard normal. The others are for models that take a root or a logarithm.
SPREADS = (None, (0.1, 0.9), (1.1, 2.0))
_PASSING_ON = (
    "Cast",
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Expand",
    "Transpose",
)


def default_shapes(
    inputs: Sequence[ir.Value], known: Mapping[str, Shape], side: int, length: int
) -> dict[str, Shape]:
    """A shape for every input. Axes of one name get one size, which is that in `known` if any."""
    sizes = {
        str(axis): size
        for value in inputs
        if value.name in known and value.shape is not None
        for axis, size in zip(value.shape, known[value.name or ""], strict=True)
        if isinstance(axis, ir.SymbolicDim) and axis.value
    }

    def size_of(value: ir.Value, index: int, axis: int | ir.SymbolicDim) -> int:
        if isinstance(axis, int) and axis >= 0:
            return axis
        rank, image = len(value.shape or ()), side if len(value.shape or ()) == 4 else side // 8
        guess = _channels(value) if index == 1 and rank > 2 else None
        guess = guess or (1 if index == 0 and rank > 1 else image if rank > 3 else length)
        named = isinstance(axis, ir.SymbolicDim) and axis.value
        return sizes.setdefault(str(axis), guess) if named else guess

    shapes = {}
    for value in inputs:
        if (name := value.name or "") in known:
            shapes[name] = known[name]
        elif value.shape is None:
            raise UsageError(
                f"the model gives {name!r} no rank. Pass --inputs, or --shapes {name}:..."
            )
        else:
            shapes[name] = tuple(size_of(value, i, axis) for i, axis in enumerate(value.shape))
    return shapes


def generate_inputs(
    inputs: Sequence[ir.Value], shapes: Mapping[str, Shape], spread: tuple[float, float] | None
) -> Feeds:
    require_size(4 * sum(map(math.prod, shapes.values())), MOST_INPUT_BYTES, "the inputs")
    rng = np.random.default_rng(0)
    return {v.name or "": _values(v, shapes[v.name or ""], spread, rng) for v in inputs}


def _values(
    value: ir.Value, shape: Shape, spread: tuple[float, float] | None, rng: np.random.Generator
) -> np.ndarray:
    assert value.dtype is not None
    name, dtype = (value.name or "").lower(), value.dtype.numpy()
    if "mask" in name or value.dtype == ir.DataType.BOOL:
        array = np.ones(shape, dtype)
        if shape:  # Some padding, since a mask of ones alone would hide what masking does.
            array[..., shape[-1] - shape[-1] // 4 :] = 0
        ignores = value.dtype == ir.DataType.BOOL and re.search("pad|ignore", name)
        array = np.asarray(~array) if ignores else array
    elif value.dtype.is_floating_point():
        spread = (-1, 1) if readers_of(value, ("GridSample",), 1) else spread
        array = (
            rng.uniform(spread[0], spread[1], shape)
            if spread
            else rng.standard_normal(shape, np.float32)
        )
    elif shape in ((), (1,)) and (known := _compared_with(value)):  # Such as a sample rate.
        array = np.full(shape, known[0])
    elif (rows := _table_rows(value)) and "position" in name and shape:
        array = np.broadcast_to(np.arange(shape[-1]) % rows, shape)
    elif rows or dtype.itemsize == 1:
        array = rng.integers(0, min(rows or 256, np.iinfo(dtype).max + 1), shape)
    else:
        array = rng.integers(0, 2, shape) if len(shape) > 1 else np.ones(shape)
    array = np.array(array, dtype, order="C")
    return array.astype(np.float32) if value.dtype == ir.DataType.BFLOAT16 else array


def readers_of(value: ir.Value, op_types: Sequence[str], slot: int) -> list[ir.Node]:
    """The nodes of these types that get the value at `slot`, perhaps after a cast or a reshape."""
    found, pending = [], [value]
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in op_types and index == slot:
                found.append(node)
            elif node.op_type in _PASSING_ON and index == 0:
                pending.append(node.outputs[0])
    return found


def _compared_with(value: ir.Value) -> list[int]:
    others = (constant_input(node, 1) for node in readers_of(value, ("Equal",), 0))
    return [x.item() for x in others if x is not None and x.size == 1]


def _table_rows(ids: ir.Value) -> int | None:
    """The size of the smallest table that these indices index."""
    sizes = [
        table.shape[node.attributes.get_int("axis", 0)]
        for node in readers_of(ids, ("Gather", "GatherElements"), 1)
        if (table := node.inputs[0]) is not None and table.shape
    ]
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _channels(image: ir.Value) -> int | None:
    for node in readers_of(image, ("Conv",), 0):
        weights = node.inputs[1].shape if node.inputs[1] else None
        if weights and len(weights) == len(image.shape or ()) and isinstance(weights[1], int):
            return weights[1] * node.attributes.get_int("group", 1)
    return 3 if len(image.shape or ()) == 4 else None


def generate_noise(kind: str, count: int, seed: int) -> np.ndarray:
    """Standard "normal" or "uniform" values, for what was a random node."""
    generator = np.random.default_rng(seed)
    return (generator.standard_normal if kind == "normal" else generator.random)(count, np.float32)
