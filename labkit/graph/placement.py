"""Where eight bits pay, after TensorRT's guide to explicit quantisation and NVIDIA's ModelOpt."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from labkit.graph.analysis import depends_on_data, is_standard

FEWEST_CHANNELS = 16
LARGEST_FP8_FILTER = 32
NO_FAST_KERNEL = (
    f"Layers with under {FEWEST_CHANNELS} channels in or out, depthwise convolutions and FP8 "
    f"filters of over {LARGEST_FP8_FILTER} elements have no fast 8-bit kernel"
)


class Neighbour(NamedTuple):
    """An input to quantise, with the range that is measured on `like`."""

    node: ir.Node
    slot: int
    like: ir.Value


def has_fast_kernel(product: ir.Node, precision: str) -> bool:
    """A size that is not fixed counts as large enough."""
    weight = product.inputs[1]
    if weight is None or weight.shape is None:
        return True
    sizes = [size if isinstance(size, int) else math.inf for size in weight.shape]
    if not product.op_type.startswith("Conv"):
        return len(sizes) > 1 and min(sizes[-2:]) >= FEWEST_CHANNELS
    if precision == "fp8" and math.prod(sizes[2:]) > LARGEST_FP8_FILTER:
        return False
    return min(sizes[0] / product.attributes.get_int("group", 1), sizes[1]) >= FEWEST_CHANNELS


def neighbours(graph: ir.Graph, names: Collection[str], *, pools: bool = True) -> list[Neighbour]:
    """The skip connections and poolings that go with these products. Fewer never have others.

    Unless these are quantised too, a convolution writes floats and the next pair cannot fuse.
    """
    products = {node for node in graph if node.name in names}
    residuals = {add: slot for add, slot, branch in _residuals(graph) if branch in products}
    reads = [*residuals.items(), *((node, 0) for node in graph if node in products)]
    found = [Neighbour(add, slot, v) for add, slot in residuals.items() if (v := add.inputs[slot])]
    for reader, slot in reads if pools else ():
        pool = _maker(reader.inputs[slot], "Flatten", "Reshape")
        if pool is None or (image := next(iter(pool.inputs), None)) is None:
            continue
        if is_standard(pool, "MaxPool") and reader.op_type in ("Add", "Conv", "ConvTranspose"):
            # With the range of its result, rounding before a maximum changes nothing.
            found.append(Neighbour(pool, 0, pool.outputs[0]))
        elif is_standard(pool, "AveragePool", "GlobalAveragePool"):
            source = _maker(image, "BatchNormalization", "Relu")
            if source in residuals or source in products:
                found.append(Neighbour(pool, 0, image))
    return list(dict.fromkeys(found))


def _residuals(graph: ir.Graph) -> Iterator[tuple[ir.Node, int, ir.Node]]:
    """Each Add that can fuse with a convolution, the slot of its skip, and that convolution."""
    depths: dict[ir.Node, int] = {}
    for node in graph:
        depths[node] = 1 + max((depths[each] for each in node.predecessors()), default=0)
        if not is_standard(node, "Add"):
            continue
        fixed = {tuple(n for n in v.shape or () if isinstance(n, int)) for v in node.inputs if v}
        makers = [_maker(value, "BatchNormalization") for value in node.inputs]
        branches = [maker for maker in makers if maker and is_standard(maker, "Conv")]
        # What broadcasts, or is a constant, is no skip.
        if branches and len(fixed) == 1 and all(map(depends_on_data, node.inputs)):
            branch = max(branches, key=depths.__getitem__)  # The skip may have a convolution too.
            yield node, 1 - makers.index(branch), branch


def _maker(value: ir.Value | None, *passed_over: str) -> ir.Node | None:
    node = value.producer() if value else None
    if node is not None and is_standard(node, "Identity", *passed_over):
        return _maker(node.inputs[0], *passed_over)
    return node
