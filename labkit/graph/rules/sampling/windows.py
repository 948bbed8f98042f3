"""Operators that read or write an image through windows: Col2Im, RoiAlign and DeformConv."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.expressions import (
    FP32,
    INT32,
    Term,
    count_to,
    fixed_size,
    folded,
    require_modest,
    size_of,
    total,
    trailing,
)
from labkit.graph.pooling import Window, windows
from labkit.graph.rules.rule import Rule

MOST_AXES = 3  # Each takes two in the rewrite, and TensorRT's tensors have eight.
MOST_GATHERED = 4  # The nodes grow with the square of the sampling ratio.
# With a ratio of 0, samples are over half a pixel apart: four at most are near any one pixel.
_NEAR_A_PIXEL = 4


def _fold(node: ir.Node, columns: Term, image_shape: Term, block_shape: Term) -> Term:
    writer, block = columns.writer, block_shape.known("block shape").tolist()
    if (rank := len(block)) > MOST_AXES:
        raise RewriteError(f"has {rank} image axes, and the rewrite takes {MOST_AXES} at most")
    axes, sizes = windows(node, block), [image_shape.take([axis]) for axis in range(rank)]
    counts = [  # How many blocks lie along each axis.
        (size + (w.before + w.after - w.span)) / w.stride + 1
        for size, w in zip(sizes, axes, strict=True)
    ]

    # From (batch × channels, places in a block..., blocks...) to one axis for each of the image's.
    batch, channels = columns.sizes(0, 1), columns.sizes(1, 2) / math.prod(block)
    image = writer.reshape(columns, batch * channels, *block, *counts)
    paired = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
    image = image.transpose(0, *paired)
    image = writer.reshape(image, batch * channels, *(counts[i] * block[i] for i in range(rank)))
    # A zero at the end of each axis stands in where fewer blocks overlap than elsewhere.
    image = image.apply("Pad", writer.constant([0] * (rank + 2) + [1] * rank))
    for i, sources in enumerate(map(_sources, sizes, counts, axes)):
        # Additions, not a ReduceSum: with that, blocks that do not overlap took 20 times as long.
        image = total(*(image.take(source, i + 1) for source in sources))
    return writer.reshape(image, batch, channels, *sizes)


def _sources(size: Term, count: Term, window: Window) -> list[Term]:
    """Along one axis, the entries that add up to each pixel: indices for each layer of overlap."""
    writer, pad, span = size.writer, window.before, window.span
    block, stride, dilation = window.kernel, window.stride, window.dilation
    pixel = writer.constant(pad).apply("Range", (size + pad).apply("Squeeze"), 1)
    if block < math.ceil(span / stride):  # Try each place in a block, or each block in reach.
        last, offsets = pixel, range(0, span, dilation)
    else:
        last, offsets = pixel / stride * stride, range(0, span, stride)
    start = last - writer.reshape(writer.constant(offsets), -1, 1)
    number = (start / stride).clamp(0, count - 1)
    place = ((pixel - start) / dilation).clamp(0, block - 1)
    hit = (number * stride).equals(start)
    hit &= (start + place * dilation).equals(pixel)
    table = hit.where(place * count + number, count * block)
    return [table.take(row) for row in range(len(offsets))]


COL2IM = Rule(
    code="col2im",
    meaning="""Col2Im, which is torch's `fold`: it adds a matrix of blocks back into an image. The
    repair gathers, for each pixel, the block entries that fall on it, and sums them. It takes one
    to three image axes of any size, and a block shape that is a constant.""",
    on=("Col2Im",),
    message="TensorRT has no Col2Im, which adds blocks into an image.",
    formula=_fold,
    fix="Write the fold as a transposed convolution.",
)


@dataclass(frozen=True)
class _Bins:
    """Along one axis of the map. `start` is (boxes, bins), and `length` (boxes, 1)."""

    size: Term
    count: int
    start: Term
    length: Term

    def neighbours(self, position: Term) -> list[tuple[Term, Term]]:
        """The pixels on both sides, with weights. The pixel is -1 for a sample off the map."""
        extent, last = self.size.cast(FP32), self.size.cast(INT32) - 1
        outside = (position < -1) | (position > extent)
        position = position.clamp(0, extent - 1)
        floor = position.apply("Floor")
        below, fraction = floor.cast(INT32), position - floor
        pairs = (below, fraction * -1 + 1), (below + 1, fraction)
        return [(outside.where(-1, pixel.clamp(0, last)), weight) for pixel, weight in pairs]


def _align(node: ir.Node, x: Term, boxes: Term, images: Term) -> Term:
    attributes, writer = node.attributes, x.writer
    centred = attributes.get_string("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    corners = boxes.cast(FP32) * attributes.get_float("spatial_scale", 1.0) - 0.5 * centred
    bins = []
    for axis, name in ((2, "output_height"), (3, "output_width")):
        low, high = corners.take([3 - axis], 1), corners.take([5 - axis], 1)
        count = attributes.get_int(name, 1)
        length = (high - low if centred else (high - low).apply("Max", 1)) / count
        start = low + length * writer.constant(range(count), FP32)
        bins.append(_Bins(size_of(x, axis), count, start, length))

    ratio, largest = attributes.get_int("sampling_ratio", 0), attributes.get_string("mode") == "max"
    if 0 < ratio <= MOST_GATHERED:
        return _by_gathers(x, images.cast(INT32), bins, ratio, largest)
    if largest:
        raise RewriteError(f"needs a sampling_ratio of 1 to {MOST_GATHERED} in max mode")
    return _by_matrices(x, images, bins, ratio)


def _by_gathers(x: Term, images: Term, bins: list[_Bins], ratio: int, largest: bool) -> Term:
    """Channels come last, so that a gather reads whole runs of memory."""
    writer, tables = x.writer, []
    for each in bins:
        samples = trailing(writer.constant(range(ratio), FP32) + 0.5, 2)
        pairs = each.neighbours(each.start + samples * each.length / ratio)
        tables.append([writer.op("Concat", *pair, axis=0) for pair in zip(*pairs, strict=True)])
    # Both become (row taps, column taps, boxes, rows of bins, columns of bins).
    row, row_weight = (table.along("Unsqueeze", 1, 4) for table in tables[0])
    column, column_weight = (table.along("Unsqueeze", 0, 3) for table in tables[1])
    height, width = (each.size.cast(INT32) for each in bins)
    pixel = (trailing(images, 2) * height + row) * width + column
    pixel = ((row < 0) | (column < 0)).where(0, pixel + 1)  # A pixel of zeros is put first.
    weight = trailing((row_weight * column_weight / (1 if largest else ratio**2)).cast(x.dtype), 1)

    flat = writer.reshape(x.transpose(0, 2, 3, 1), -1, size_of(x, 1))
    flat = flat.apply("Pad", writer.constant([1, 0, 0, 0]))
    rows = [(pixel.take(i), weight.take(i)) for i in range(2 * ratio)]
    parts = [flat.take(p.take(j)) * w.take(j) for p, w in rows for j in range(2 * ratio)]
    # ONNX's maximum is of the weighted pixels, not of the samples that they add up to.
    y = writer.op("Max", *parts) if largest else total(*parts)
    return y.transpose(0, 3, 1, 2)


def _by_matrices(x: Term, images: Term, bins: list[_Bins], ratio: int) -> Term:
    """The longer axis goes first, which leaves the smaller intermediate."""
    writer, (height, width) = x.writer, (fixed_size(x.value, axis) or 1 for axis in (2, 3))
    first, second = bins[::-1] if width > height else bins
    known = fixed_size(images.value, 0), fixed_size(x.value, 1), first.count, min(height, width)
    require_modest(math.prod(size or 1 for size in known), "an intermediate")
    batch, channels, boxes = size_of(x, 0), size_of(x, 1), size_of(images, 0)

    # The batch is a part of the first axis, where other images' pixels have no weight.
    own = trailing(images, 3).equals(trailing(count_to(batch), 1))
    matrix = own.where(_matrix(first, ratio).along("Unsqueeze", 2), 0).cast(x.dtype)
    x = x.transpose(0, 3, 2, 1) if width > height else x.transpose(0, 2, 3, 1)
    x = writer.reshape(x, batch * first.size, second.size * channels)
    x = writer.reshape(matrix, boxes * first.count, batch * first.size) @ x
    x = writer.reshape(x, boxes, first.count, second.size, channels)
    y = _matrix(second, ratio).cast(x.dtype).along("Unsqueeze", 1) @ x
    return y.transpose(0, 3, 2, 1) if width > height else y.transpose(0, 3, 1, 2)


def _matrix(bins: _Bins, ratio: int) -> Term:
    """The weight of each pixel in each bin's average, as (boxes, bins, pixels)."""
    writer, pixel = bins.size.writer, count_to(bins.size).cast(INT32)
    start, length = trailing(bins.start, 1), trailing(bins.length, 1)
    count = writer.constant(ratio, FP32) if ratio > 0 else length.apply("Ceil")
    divisor = count.apply("Max", 1)
    sample = trailing(writer.constant(range(ratio if ratio > 0 else _NEAR_A_PIXEL + 1), FP32), 3)
    if ratio <= 0:  # Begin at the last sample that is a whole pixel before this one.
        before = (pixel.cast(FP32) - 1 - start) / (length / divisor).apply("Max", 0.5) - 0.5
        sample += before.apply("Floor").clamp(0, divisor - 1)
    pairs = bins.neighbours(start + (sample + 0.5) * length / divisor)
    below, above = ((at.equals(pixel) & (sample < count)).where(w, 0) for at, w in pairs)
    return (below + above).along("ReduceSum", 0, keepdims=0) / divisor


ROI_ALIGN = Rule(
    code="roi-align",
    meaning="""RoiAlign, which pools a box of a feature map to a fixed size. TensorRT-RTX has no
    plugin for it. With a `sampling_ratio` of 1 to 4, the repair gathers and weighs the four pixels
    round each sample. With 0, where the number of samples depends on the box, or with more than 4,
    it multiplies the map by two matrices for each box. That is slower, spreads an inf or a NaN to
    every box, and declines `max` mode and intermediates of over 2^28 values. Boxes, their number
    and all sizes may be dynamic.""",
    on=("RoiAlign",),
    message="This TensorRT has no RoiAlign.",
    formula=_align,
    fix="Try a sampling_ratio of 2, and measure the accuracy again. With 0 or over 4, a rewrite is "
    "several times slower than torchvision.",
)


def _convolve(
    node: ir.Node,
    x: Term,
    weights: Term,
    offsets: Term,
    bias: Term | None = None,
    mask: Term | None = None,
) -> Term:
    writer, get = x.writer, node.attributes.get_ints
    kernel = [size for size in get("kernel_shape") or weights.shape[2:] if size]
    if len(kernel) != 2:
        raise RewriteError("needs a 2D kernel of a fixed size")
    axes, taps = windows(node, kernel), math.prod(kernel)
    groups, offset_groups = (node.attributes.get_int(name, 1) for name in ("group", "offset_group"))
    # Unlike the others' sizes, the batch multiplies the model's own tensors as much.
    pixels = math.prod(fixed_size(offsets.value, axis) or 1 for axis in (2, 3))
    require_modest((fixed_size(x.value, 1) or 1) * taps * pixels, "for each image a sample")
    batch, channels = size_of(x, 0), size_of(x, 1)
    rows, columns = size_of(offsets, 2), size_of(offsets, 3)

    # Each offset group is an image of its own, with a grid of (taps × rows, columns).
    images = batch * offset_groups
    moves = writer.reshape(offsets.cast(FP32), images, *kernel, 2, rows, columns)
    grid = []
    for i, count in ((1, columns), (0, rows)):  # A grid has x first, and the offsets y.
        tap = writer.constant(range(kernel[i])) * axes[i].dilation - axes[i].before
        regular = trailing(tap, 3 - i) + trailing(count_to(count) * axes[i].stride, 1 - i)
        position = moves.take(i, axis=3) + folded(regular.cast(FP32))
        normalised = (position * 2 + 1) / size_of(x, 2 + i).cast(FP32) - 1
        grid.append(writer.reshape(normalised, images, rows * taps, columns, 1))
    image = writer.reshape(x, images, channels / offset_groups, size_of(x, 2), size_of(x, 3))
    # The mode is left out: linear is the default, and some parsers misread the word.
    samples = image.cast(FP32).apply("GridSample", writer.op("Concat", *grid, axis=3)).cast(x.dtype)
    if mask:
        samples *= writer.reshape(mask, images, 1, rows * taps, columns)

    filters, depth = size_of(weights, 0), channels / groups * taps
    matrices = writer.reshape(weights, groups, filters / groups, depth)
    y = matrices @ writer.reshape(samples, batch, groups, depth, rows * columns)
    y = writer.reshape(y, batch, filters, rows, columns)
    return y + trailing(bias, 2) if bias else y


DEFORM_CONV = Rule(
    code="deform-conv",
    meaning="""DeformConv, a convolution whose taps are moved by offsets. TensorRT-RTX has no plugin
    for it. The repair samples every tap with one GridSample, and multiplies the result by the
    weights. It takes groups, offset groups, a mask and dynamic sizes, and declines all but 2D
    images.""",
    on=("DeformConv",),
    message="This TensorRT has no DeformConv.",
    formula=_convolve,
    fix="Write the layer as a grid_sample and a 1×1 convolution.",
)
