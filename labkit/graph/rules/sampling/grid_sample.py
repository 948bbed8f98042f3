"""GridSample on images, and the AffineGrid that makes its grid."""

import onnx
import onnx_ir as ir

from labkit.base.files import StrPath
from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import FP32, Term, count_to, fixed_size, folded, trailing
from labkit.graph.grid_sample import Sampling, grid_sample_nodes
from labkit.graph.model_file import rewrite_file
from labkit.graph.rules.rule import LayerCheck, Misreading, Rule

_SAMPLE_MODES = {"zeros": "fill", "border": "clamp", "reflection": "reflect"}
_LAST_OLD_SPELLING = 19


def settings(node: ir.Node) -> dict[str, object]:
    how = Sampling.of(node)
    return {
        "interpolation_mode": how.mode,
        "sample_mode": _SAMPLE_MODES[how.padding],
        "align_corners": how.align_corners,
    }


def repair(model: ir.Model) -> None:
    nodes, opset = grid_sample_nodes(model), model.opset_imports[""]
    if not any(Sampling.of(node).mode == "cubic" for node in nodes):
        drop_linear_modes(model)
        return
    for node in model.graph.all_nodes():
        known = is_standard(node) and node.op_type != "GridSample" and onnx.defs.has(node.op_type)
        if known and onnx.defs.get_schema(node.op_type, opset).since_version > _LAST_OLD_SPELLING:
            raise RewriteError(f"cubic needs opset 19, and {node.op_type} has changed since then")
    for node in nodes:
        mode = Sampling.of(node).mode
        node.attributes["mode"] = ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}")
    model.opset_imports[""] = _LAST_OLD_SPELLING


def repair_grid_sample_modes(source: StrPath, destination: StrPath) -> list[str]:
    """Write a copy that every TensorRT parser reads rightly, and return the nodes changed.

    `build_engine` needs no such copy; this is for trtexec and other builders.
    """
    return rewrite_file(source, destination, drop_linear_modes)


def drop_linear_modes(model: ir.Model) -> list[str]:
    """The repair that keeps the opset, and so refuses a cubic node."""
    repaired = []
    for node in grid_sample_nodes(model):
        mode = node.attributes.get_string("mode")
        if mode == "cubic":
            raise RewriteError(
                f"node {node.name!r} is cubic, which opset 20 can only spell in the way that older "
                "parsers misread. Export at opset 19, or build it with build_engine."
            )
        if mode == "linear":
            del node.attributes["mode"]
            repaired.append(node.name or "")
    return repaired


GRID_SAMPLE_MISREAD = Rule(
    code="grid-sample-misread",
    meaning="""Older parsers take opset 20's GridSample modes `linear` and `cubic` for nearest. The
    repair leaves out `linear`, which is the default. For `cubic` it goes back to opset 19, if no
    other operator in the graph has changed since.""",
    stage="misreading",
    layer=LayerCheck("GridSample", settings, guard=True),
    when=lambda found: found.setting in ("interpolation_mode", "sample_mode", "align_corners"),
    message=Misreading.message,
    repair=repair,
    opset=1,
    fix="Export at opset 19 or lower, or build with labkit.build_engine, which sets the layer "
    "right.",
)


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


AFFINE_GRID = Rule(
    code="affine-grid",
    meaning="""AffineGrid, which makes the grid that a GridSample reads from a batch of affine maps.
    The repair multiplies and adds, in 2D or 3D and at any sizes. It has no matrix product, which
    TF32 would round.""",
    on=("AffineGrid",),
    message="TensorRT has no AffineGrid.",
    formula=_grid,
    fix="Multiply a constant grid by the affine maps.",
)
