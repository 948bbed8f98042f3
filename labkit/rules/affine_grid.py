"""AffineGrid, which makes the grid that a GridSample reads from a batch of affine maps.

The repair multiplies and adds, in 2D or 3D and at any sizes. It has no matrix product, which TF32
would round.
"""

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, Term
from labkit.graph.sizes import count_to, fixed_size, folded, trailing
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    return "TensorRT has no AffineGrid." if is_standard(node, "AffineGrid") else None


def _grid(node: ir.Node, theta: Term, size: Term) -> Term:
    rank = fixed_size(theta.value, 1) or (fixed_size(size.value, 0) or 0) - 2
    if rank not in (2, 3):
        raise RewriteError("needs to be known as 2D or 3D")
    maps = theta.cast(FP32).along("Unsqueeze", *range(1, rank + 1))
    grid = maps.take(rank, axis=-1)
    for column in range(rank):  # x, y and z, which go with the last axis first.
        count = size.take([rank + 1 - column])
        extent = (count - node.attributes.get_int("align_corners", 0)).apply("Max", 1)
        coordinate = (count_to(count) * 2 + 1 - count).cast(FP32) / extent.cast(FP32)
        grid += maps.take(column, axis=-1) * folded(trailing(coordinate, column + 1))
    return grid.cast(theta.dtype)


rule = Rule(
    code="affine-grid",
    match=match,
    formula=_grid,
    fix="Use the repaired model, or multiply a constant grid by the affine maps.",
    example="""g (float[1,2,3] theta) => (float[1,4,5,2] grid) <int64[4] size = {1, 1, 4, 5}>
        { grid = AffineGrid(theta, size) }""",
)
