"""Pooling and unpooling."""

import itertools
import math

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import OLDER_ONNX, is_standard
from labkit.graph.expressions import (
    INT32,
    INT64,
    Term,
    contents,
    count_to,
    fixed_size,
    folded,
    require_modest,
    size_of,
    total,
    trailing,
)
from labkit.graph.pooling import POOLS, Window, pads_to_same, windows
from labkit.graph.rules.rule import Rule

MOST_TAPS = 16  # A longer window is gathered whole and reduced: slower, but in few nodes.


def pool(node: ir.Node, x: Term) -> Term | list[Term]:
    # The last axis comes first, so that of equal values the first in row-major order wins.
    axes = [_Axis(node, x, window) for window in reversed(windows(node))]
    if node.op_type == "MaxPool":
        return _largest(x, axes, bool(node.attributes.get_int("storage_order")))
    if node.op_type == "LpPool":
        power = node.attributes.get_int("p", 2)
        x = x.apply("Abs").apply("Pow", power)
        for axis in axes:
            x = axis.total(x)
        return x.apply("Pow", 1 / power)
    for axis in axes:
        counted = axis.padded if node.attributes.get_int("count_include_pad") else axis.inside
        count = counted.cast(INT32).along("ReduceSum", 0, keepdims=0).apply("Max", 1)
        x = axis.total(x) / axis.spread(count.cast(x.dtype))
    return x


class _Axis:
    """Which pixels the windows along one axis read, in tables of (places in a window, windows)."""

    def __init__(self, node: ir.Node, x: Term, window: Window) -> None:
        writer, kernel, stride, dilation = x.writer, window.kernel, window.stride, window.dilation
        size = size_of(x, window.axis)
        self.window, self.size = window, size
        self.later = len(windows(node)) + 1 - window.axis
        if pads_to_same(node):
            self.count = (size + (stride - 1)) / stride
            padding = ((self.count - 1) * stride + window.span - size).apply("Max", 0)
            before = (padding + (node.attributes.get_string("auto_pad") == "SAME_LOWER")) / 2
            end = size + padding - before
        else:
            self.count = (size + (window.before + window.overhang - window.span + stride)) / stride
            before, end = writer.constant([window.before]), size + window.after
        if kernel > MOST_TAPS and (count := contents(self.count)) is not None:
            others = (fixed_size(x.value, i) or 1 for i in range(window.axis + 1 + self.later))
            lines = math.prod(others) / (fixed_size(x.value, window.axis) or 1)
            require_modest(lines * kernel * count.item(), "gathered windows")

        start = count_to(self.count) * stride - before
        pixels = start + writer.constant([[tap * dilation] for tap in range(kernel)])
        self.inside, self.padded = (pixels > -1) & (pixels < size), pixels < end
        # In place of padding, a window's nearest pixel is read again, which changes no maximum.
        first = start + ((start * -1).apply("Max", 0) + (dilation - 1)) / dilation * dilation
        last = start + (size - 1 - start) / dilation * dilation
        self.pixels = pixels.clamp(first, last).clamp(0, size - 1).cast(INT32)
        self.unpadded = not (window.before or window.overhang or pads_to_same(node))

    def spread(self, table: Term) -> Term:
        return folded(trailing(table, self.later))

    def tap(self, x: Term, place: int) -> Term:
        """The pixel at this place in every window."""
        window = self.window
        if not self.unpadded:
            return x.take(folded(self.pixels.take(place)), window.axis)
        start = place * window.dilation
        end = folded((self.count - 1) * window.stride + (start + 1))
        return x.slice(start, end, window.axis, window.stride)

    def total(self, x: Term) -> Term:
        if self.window.kernel > MOST_TAPS:
            whole = self.spread(self.inside).where(self._whole(x), 0)
            return whole.along("ReduceSum", self.window.axis, keepdims=0)
        parts = [self.tap(x, place) for place in range(self.window.kernel)]
        if not self.unpadded:
            parts = [self.spread(self.inside.take(i)).where(p, 0) for i, p in enumerate(parts)]
        return total(*parts)

    def largest(self, x: Term, index: Term | None, step: Term) -> tuple[Term, Term]:
        """Each window's maximum and its index. `index` has the later axes' part of that."""
        axis, offsets = self.window.axis, self.pixels * step.cast(INT32)
        if self.window.kernel > MOST_TAPS:
            whole, indices = self._whole(x), self.spread(offsets)
            place = whole.apply("ArgMax", axis=axis, dtype=INT64)
            indices = self._whole(index) + indices if index else _like(indices, whole)
            x, index = (
                each.apply("GatherElements", place, axis=axis).along("Squeeze", axis)
                for each in (whole, indices)
            )
            return x, index

        def candidate(place: int) -> tuple[Term, Term]:
            offset = self.spread(offsets.take(place))
            return self.tap(x, place), self.tap(index, place) + offset if index else offset

        (best, at), *others = map(candidate, range(self.window.kernel))
        for value, its_index in others:
            better = value > best
            best, at = better.where(value, best), better.where(its_index, at)
        return best, at if others else _like(at, best)

    def _whole(self, x: Term) -> Term:
        return x.take(folded(self.pixels), self.window.axis)


def _largest(x: Term, axes: list[_Axis], column_major: bool) -> list[Term]:
    """The indices count through the whole tensor, batch and channels included."""
    writer, batch, channels = x.writer, size_of(x, 0), size_of(x, 1)
    steps, area = {}, writer.constant([1])
    for axis in reversed(axes) if column_major else axes:
        steps[axis], area = area, area * axis.size
    planes = writer.reshape(count_to(batch * channels) * area, batch, channels, *[1] * len(axes))
    x, index = axes[0].largest(x, None, steps[axes[0]])
    for axis in axes[1:]:
        x, index = axis.largest(x, index, steps[axis])
    return [x, index.cast(INT64) + folded(planes)]


def _like(term: Term, other: Term) -> Term:
    return term.apply("Expand", other.apply("Shape", dtype=INT64))


def _keeps_a_window(node: ir.Node, sure: bool) -> bool:
    return is_standard(node, *POOLS) and any(
        window.ceil_mode
        and window.count(size, window.after + window.stride - 1) != window.count(size)
        for window, size in _possible_sizes(node, sure)
    )


def _possible_sizes(node: ir.Node, sure: bool) -> list[tuple[Window, int]]:
    """Of a dynamic size, only its remainder by the stride matters."""
    pairs = []
    for window in windows(node):
        size = fixed_size(node.inputs[0], window.axis) if sure else None
        pairs += [(window, each) for each in ([size] if size else range(window.stride))]
    return pairs


def _pad_instead(node: ir.Node, x: Term) -> list[Term]:
    _forget_wrong_sizes(node)
    axes = windows(node)
    before, after = [w.before for w in axes], [w.overhang for w in axes]
    if node.attributes.get_int("count_include_pad"):  # Zeros for the padding that counts.
        pads = [0, 0, *before, 0, 0, *(w.after for w in axes)]
        if any(pads):
            x = x.apply("Pad", x.writer.constant(pads))
        before, after = [0] * len(axes), [w.overhang - w.after for w in axes]
    replaced = ("auto_pad", "ceil_mode", "count_include_pad", "pads")
    kept = {name: value for name, value in node.attributes.items() if name not in replaced}
    dtypes = [x.dtype, INT64][: len(node.outputs)]
    return x.writer.ops(node.op_type, [x], dtypes, pads=before + after, **kept)


def _forget_wrong_sizes(node: ir.Node) -> None:
    """If ONNX has counted the extra window, the sizes from here on have to be inferred anew."""
    x, y = node.inputs[0], node.outputs[0]
    sizes = ((w, fixed_size(x, w.axis), fixed_size(y, w.axis)) for w in windows(node))
    if node.graph and any(old and new and w.count(old) != new for w, old, new in sizes):
        for later in itertools.dropwhile(lambda other: other is not node, node.graph.all_nodes()):
            for value in later.outputs:
                value.shape = value.shape and ir.Shape([None] * len(value.shape))


@Rule(
    code="pool-ceil-mode",
    meaning="""Pooling with `ceil_mode` that TensorRT builds and gets wrong. It keeps a last window
    that starts in the padding, which ONNX Runtime and torch drop. And with `count_include_pad`, it
    divides a window that reaches past the padding by its whole size. The repair is the same pooling
    with more padding in the place of `ceil_mode`, and is right at any size. Nodes that TensorRT
    gets right at every size that they can have are left alone.""",
    stage="miscomputed",
    on=POOLS,
    formula=_pad_instead,
    opset=11,
    fix="Build with labkit.build_engine, which rewrites it, or pad in the place of ceil_mode.",
    example="""g (float[1,2,5,5] x) => (float[1,2,3,3] y)
        { y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x) }
        """,
)
def pool_ceil_mode(node: ir.Node) -> str | None:
    if not node.attributes.get_int("ceil_mode"):
        return None
    # Before opset 22 ONNX infers TensorRT's sizes, so after one such node no size is sure.
    earlier = itertools.takewhile(lambda other: other is not node, node.graph or ())
    sure = not any(_keeps_a_window(other, sure=True) for other in earlier)
    if _keeps_a_window(node, sure):
        return "With ceil_mode, TensorRT can keep a last window that starts in the padding."
    if node.attributes.get_int("count_include_pad") and any(
        window.ceil_mode and (size + window.before + window.after - window.span) % window.stride
        for window, size in _possible_sizes(node, sure)
    ):
        return "With ceil_mode, TensorRT's average can count places that lie beyond the padding."
    return None


MAX_POOL_INDICES = Rule(
    code="max-pool-indices",
    meaning="""A MaxPool that also gives the indices of its maxima, as torch's does with
    `return_indices`. The repair compares the pixels of each window in turn, and keeps the index of
    the first of the largest, as ONNX Runtime does. It takes any attributes and dynamic sizes.""",
    on=("MaxPool",),
    when=lambda node: len(node.outputs) > 1,
    message="TensorRT's MaxPool does not give the indices of its maxima.",
    formula=pool,
    fix="Leave out return_indices if nothing needs them.",
)


_TOO_MANY_PIXELS = {1: 100_000, 2: 100_000, 3: 100_000_000}


@Rule(
    code="pool-options",
    meaning="""Pooling that is dilated, has over three axes or a huge window, or an LpPool that has
    one axis or a `p` over 2. The repair takes the maximum or the sum along each axis in turn, at
    any sizes. It declines long windows that overlap so much that their pixels, gathered, would be
    over 2^28 values.""",
    on=POOLS,
    formula=pool,
    fix="Pool without this option. A rewrite is slow for overlapping windows over 16 pixels long.",
)
def pool_options(node: ir.Node) -> str | None:
    axes, norm = windows(node), node.op_type == "LpPool"
    if any(window.dilation != 1 for window in axes):
        return "TensorRT has no dilated pooling."
    if norm and node.attributes.get_int("p", 2) not in (1, 2):
        return "TensorRT's LpPool takes only p=1 and p=2."
    if len(axes) not in _TOO_MANY_PIXELS or (norm and len(axes) == 1):
        return f"TensorRT has no {len(axes)}D {node.op_type}."
    if math.prod(window.kernel for window in axes) >= (limit := _TOO_MANY_PIXELS[len(axes)]):
        return f"TensorRT pools only windows of under {limit:,} pixels."
    return None


def _unpool(node: ir.Node, x: Term, indices: Term, shape: Term | None = None) -> Term:
    writer = x.writer
    image = [
        (size_of(x, w.axis) - 1) * w.stride + (w.kernel - w.before - w.after) for w in windows(node)
    ]
    usual = folded(writer.op("Concat", size_of(x, 0), size_of(x, 1), *image, axis=0))
    shape = shape or usual
    ours, its = contents(usual), contents(shape)
    differs = ours is not None and its is not None and (ours != its).any()
    if OLDER_ONNX and differs and indices.value.producer() is None:
        raise RewriteError(
            "has an output_shape that this onnx release and ONNX Runtime read differently. Install "
            "onnx 1.24, in which they agree"
        )
    count = shape.take([0])
    for axis in range(1, 2 + len(windows(node))):
        count *= shape.take([axis])
    zeros = writer.constant([0], x.dtype).apply("Expand", folded(count))
    flat = zeros.apply("ScatterND", writer.reshape(indices, -1, 1), writer.reshape(x, -1))
    return writer.reshape(flat, shape)


MAX_UNPOOL = Rule(
    code="max-unpool",
    meaning="""MaxUnpool, which puts pooled values back where their indices say, among zeros. The
    repair is a scatter, at any sizes. With `output_shape`, the indices count through that shape, as
    in ONNX Runtime and torch. If one index comes with different values, the engine may keep any of
    them, as torch does on a GPU. Up to onnx 1.23, ONNX's own test has them count through the usual
    shape, so beside such an onnx it declines another `output_shape`, unless the graph finds the
    indices itself.""",
    on=("MaxUnpool",),
    message="TensorRT has no MaxUnpool.",
    formula=_unpool,
    fix="Write the unpooling as a scatter into zeros.",
)


def _norm(node: ir.Node, x: Term) -> Term:
    p = node.attributes["p"].as_int()
    powers = x.apply("Abs").apply("Pow", p)
    return powers.along("ReduceSum", *range(2, len(x.shape))).apply("Pow", 1 / p)


GLOBAL_LP_POOL = Rule(
    code="global-lp-pool",
    meaning="""A GlobalLpPool with an odd `p`. TensorRT leaves out the absolute value, so signs
    cancel. The repair writes the norm out.""",
    stage="miscomputed",
    on=("GlobalLpPool",),
    when=lambda node: node.attributes.get_int("p", 2) % 2,
    message="TensorRT sums this GlobalLpPool's powers with their signs.",
    formula=_norm,
    opset=13,
    fix="Build with labkit.build_engine, which rewrites it.",
    example="""g (float[1,2,4,4] x) => (float[1,2,1,1] y) <float half = {0.5}>
        { signed = Sub(x, half)  y = GlobalLpPool<p=1>(signed) }""",
)
