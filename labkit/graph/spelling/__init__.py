"""Other spellings of a graph, which compute the same and suit TensorRT's 16-bit kernels better.

Each is a function of the model and the nodes that it may change, and works in place. The node that
does the work keeps its name, so that a recipe and a profile can still speak of it.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import flatten, is_standard, remove_dead_nodes
from labkit.graph.precision.casts import FP32
from labkit.graph.spelling.constants import fold_constants
from labkit.graph.spelling.convolutions import fold_pixels
from labkit.graph.spelling.layers import cheap_gelu, fold_scales, sum_in_fp32

Spelling = Callable[[ir.Model, list[ir.Node]], None]
FASTER: tuple[Spelling, ...] = (
    fold_constants,
    fold_pixels,
    fold_scales,
    cheap_gelu,
)
FP32_SUMS: tuple[Spelling, ...] = (sum_in_fp32,)
_OPSET = 14


def respell(model: ir.Model, spellings: Sequence[Spelling], spared: Collection[str]) -> None:
    for spelling in spellings if model.opset_imports.get("", 0) >= _OPSET else ():
        nodes = [node for node in model.graph if is_standard(node) and node.name not in spared]
        with suppress(RewriteError):  # The nodes that it has not reached stay as they are.
            spelling(model, [node for node in nodes if node.outputs[0].dtype == FP32])
        remove_dead_nodes(model)
    flatten(model)
