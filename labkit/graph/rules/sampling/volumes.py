"""GridSample on a volume, as gathers and arithmetic."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from labkit.base.files import StrPath
from labkit.graph.expressions import FP32, INT32, Term, replace_nodes, total
from labkit.graph.grid_sample import Sampling, volumetric_nodes
from labkit.graph.model_file import rewrite_file
from labkit.graph.rules.rule import Rule

MOST_VOXELS = 2**31 - 1


def rewrite_grid_sample_5d(source: StrPath, destination: StrPath) -> list[str]:
    """Write a copy of `source` with no 5D GridSample, and return the names of those replaced."""
    return rewrite_file(source, destination, repair)


def repair(model: ir.Model) -> list[str]:
    """The formulas are torch's, operation for operation, so that both round a coordinate alike.

    Coordinates and sums are fp32 whatever the volume's type, and voxel indices are integers:
    fp32 would lose count of them past 2^24.
    """
    nodes = volumetric_nodes(model, most_voxels=MOST_VOXELS)
    replace_nodes(model, nodes, _sample)
    return [node.name or "" for node in nodes]


@dataclass(frozen=True)
class _Tap:
    """One neighbour along one axis. `inside` is None where padding keeps every tap inside."""

    index: Term
    weight: Term | None
    inside: Term | None


def _sample(node: ir.Node, volume: Term, grid: Term) -> Term:
    """Works on flat views: the volume as (batch, channels, voxels), taps as (batch, 1, points)."""
    writer, how = volume.writer, Sampling.of(node)
    batch, channels, depth, height, width = (volume.sizes(i, i + 1) for i in range(5))
    points = grid.sizes(1, 2) * grid.sizes(2, 3) * grid.sizes(3, 4)
    flat_volume = writer.reshape(volume, batch, channels, depth * height * width)
    flat_grid = writer.reshape(grid.cast(FP32), batch, 1, points, 3)
    flat_result = writer.op("Concat", batch, channels, points, axis=0)
    taps = [
        _taps(flat_grid.take(component, 3), size, how)
        for component, size in ((2, depth), (1, height), (0, width))  # A grid holds x, y, z.
    ]

    rows, columns = height.cast(INT32), width.cast(INT32)
    corners = []
    for z, y, x in itertools.product(*taps):
        index = ((z.index * rows + y.index) * columns + x.index).apply("Expand", flat_result)
        value = flat_volume.apply("GatherElements", index, axis=2).cast(FP32)
        if x.weight and y.weight and z.weight:
            value = value * (x.weight * y.weight * z.weight)
        if x.inside and y.inside and z.inside:
            # A weight of zero would not do: the voxel that stands in may be inf.
            value = (x.inside & y.inside & z.inside).where(value, 0)
        corners.append(value)
    return writer.reshape(total(*corners).cast(volume.dtype), batch, channels, grid.sizes(1, 4))


def _taps(normalised: Term, size: Term, how: Sampling) -> list[_Tap]:
    extent = size.cast(FP32)
    if how.align_corners:
        position = (normalised + 1) * 0.5 * (extent - 1)
    else:
        position = ((normalised + 1) * extent - 1) * 0.5
    if how.padding == "reflection":
        position = _reflect(position, extent, how.align_corners)
    # With zeros, everything past -2 or extent + 1 is alike; the clamp keeps it inside int32.
    limits = (-2, extent + 1) if how.padding == "zeros" else (0, extent - 1)
    position = position.clamp(*limits)

    neighbours: list[tuple[Term, Term | None]]
    if how.mode == "nearest":
        neighbours = [(position.apply("Round").cast(INT32), None)]
    else:
        below = position.apply("Floor")
        index = below.cast(INT32)
        neighbours = [(index, below + 1 - position), (index + 1, position - below)]
    taps = []
    for index, weight in neighbours:
        safe = index.clamp(0, size.cast(INT32) - 1)  # Whatever a NaN was cast to, too.
        inside = safe.equals(index) if how.padding == "zeros" else None
        taps.append(_Tap(safe, weight, inside))
    return taps


def _reflect(position: Term, extent: Term, align_corners: bool) -> Term:
    """Fold at the outer voxels' centres if the corners are aligned, else at their outer edges."""
    distance = (position if align_corners else position + 0.5).apply("Abs")
    period = ((extent - 1 if align_corners else extent) * 2).apply("Max", 1)
    phase = distance - (distance / period).apply("Floor") * period
    folded = phase.apply("Min", period - phase)
    return folded if align_corners else folded - 0.5


@Rule(
    code="grid-sample-5d",
    meaning="""A GridSample on a volume, before TensorRT 11.2 and TensorRT-RTX 1.6. The repair
    spells it out as gathers and arithmetic, unless it is cubic.""",
    on=("GridSample",),
    repair=repair,
    opset=1,
    fix="Rewrite it as gathers with labkit.rewrite_grid_sample_5d, or use labkit's plugin, or a "
    "TensorRT that has it (11.2, or TensorRT-RTX 1.6).",
)
def grid_sample_5d(node: ir.Node) -> str | None:
    volume = node.inputs[0] if node.inputs else None
    message = "This GridSample samples a volume, and TensorRT samples only images."
    return message if volume and len(volume.shape or ()) == 5 else None
