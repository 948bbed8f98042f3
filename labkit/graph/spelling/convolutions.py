"""A network's first convolution, with each block of pixels that it steps over folded into one.

Tensor cores take 64 channels at a time, so a kernel on 3 of them wastes most of each step. Folded,
it has more channels and fewer steps. One that cuts a picture into patches becomes a plain product.
"""

import math

import numpy as np
import onnx_ir as ir

from labkit.graph.expressions import FP32, Term, constant_input, replace_nodes
from labkit.graph.spelling.layers import wide_sum

_FEW_CHANNELS, _ALIGNED = 4, 8


def fold_pixels(model: ir.Model, nodes: list[ir.Node]) -> None:
    replace_nodes(model, [node for node in nodes if _gains(node)], _folded)


def _gains(node: ir.Node) -> bool:
    """On a volume, the folding costs more than any but a patch's convolution gains."""
    weight, get = constant_input(node, 1), node.attributes.get_ints
    if node.op_type != "Conv" or weight is None or weight.shape[1] > _FEW_CHANNELS:
        return False
    source, strides = node.inputs[0], get("strides") or [1]
    sizes = [*(source.shape or ())][2:] if source else []
    plain = node.attributes.get_int("group", 1) == 1 and max(get("dilations") or [1]) == 1
    plain &= node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    pairs = list(zip(sizes, strides, strict=False))
    divides = all(isinstance(size, int) and size % stride == 0 for size, stride in pairs)
    fits = len(sizes) == len(strides) > 1 and divides and 1 < max(strides) <= max(weight.shape[2:])
    return plain and fits and (len(sizes) == 2 or _cuts_patches(node, weight))


def _cuts_patches(node: ir.Node, weight: np.ndarray) -> bool:
    get = node.attributes.get_ints
    return tuple(get("strides") or ()) == weight.shape[2:] and not any(get("pads") or ())


def _folded(node: ir.Node, x: Term, w: Term, bias: Term | None = None) -> Term:
    writer, weight, sizes = x.writer, w.known("weight"), x.shape[2:]
    strides, rank = list(node.attributes.get_ints("strides") or ()), len(sizes)
    pads = node.attributes.get_ints("pads") or [0] * 2 * rank
    channels = weight.shape[1]
    if channels * math.prod(strides) % _ALIGNED:
        x = x.apply(
            "Pad", writer.constant([0] * (rank + 3) + [_FEW_CHANNELS - channels] + [0] * rank)
        )
        channels = _FEW_CHANNELS
    around, before, after, split, taps = [(0, 0), (0, channels - weight.shape[1])], [], [], [], []
    for axis, stride in enumerate(strides):
        kernel, size = weight.shape[2 + axis], sizes[axis] or 0
        offset = -pads[axis] % stride  # Where in its block the kernel begins.
        count = math.ceil((offset + kernel) / stride)
        made = (size + pads[axis] + pads[rank + axis] - kernel) // stride + 1
        around.append((offset, count * stride - kernel - offset))
        before.append(math.ceil(pads[axis] / stride))
        after.append(made + count - 1 - size // stride - before[-1])
        split += [size // stride, stride]
        taps += [count, stride]
    blocks, within = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    folded = np.pad(weight, around).reshape(-1, channels, *taps).transpose(0, 1, *within, *blocks)
    folded = folded.reshape(len(weight), -1, *taps[::2])
    x = writer.reshape(x, -1, channels, *split)
    if not _cuts_patches(node, weight):
        x = writer.reshape(x.transpose(0, 1, *within, *blocks), -1, folded.shape[1], *split[::2])
        operands = x, writer.constant(folded, FP32), *filter(None, [bias])
        y = writer.op("Conv", *operands, pads=before + after)
        writer.nodes[-1].name = node.name
        return y
    rows = writer.reshape(x.transpose(0, *blocks, 1, *within), -1, folded.shape[1])
    y = rows @ writer.constant(folded.reshape(len(folded), -1).T.copy(), FP32)
    writer.nodes[-1].name = node.name
    y = wide_sum(y, bias) if bias else y  # A patch's long sum cancels, and so needs fp32.
    return writer.reshape(y, -1, *split[::2], len(folded)).transpose(
        0, rank + 1, *range(1, rank + 1)
    )
