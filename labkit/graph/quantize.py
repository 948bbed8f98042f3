"""INT8 and FP8: calibrating each product's operands, and the nodes that round them.

A transformer has a few channels that are far larger than the rest, and one scale for all leaves
the others with a handful of steps. *Smoothing* divides each channel by a factor and multiplies the
weights by it, which is exact (Xiao et al., SmoothQuant, 2022).

Every zero point is 0, weights have a scale for each output channel, and biases stay floats.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.base.comparing import to_numpy
from labkit.base.files import StrPath, user_path
from labkit.base.records.check import CALIBRATIONS, QUANTIZABLE
from labkit.errors import PrecisionError, UsageError, summary
from labkit.graph.analysis import (
    constant,
    depends_on_data,
    fed_inputs,
    flatten,
    is_standard,
    narrow_floats,
    remove_dead_nodes,
    require_nodes,
)
from labkit.graph.expressions import constant_input
from labkit.graph.model_file import as_file, load_model, save_model
from labkit.graph.onnx_runtime import open_as_written
from labkit.graph.placement import NO_FAST_KERNEL, has_fast_kernel, neighbours
from labkit.graph.precision.casts import FP32, add_constant
from labkit.graph.precision.quantized_products import codes_of, store_codes
from labkit.graph.simplify import fold_constants, raise_opset

Arrays = Mapping[str, np.ndarray]
Operand = tuple[str, bool]
"""An activation's name, and whether it is smoothed."""
PERCENTILE = 99.99
_BINS = 2048
# The type, its largest value, and the first opset that has it with a scale for each channel.
FORMATS = {"int8": (ir.DataType.INT8, 127, 13), "fp8": (ir.DataType.FLOAT8E4M3FN, 448, 19)}
OPSET = 19
"""The first in which a scale may be fp16."""


@dataclass(frozen=True)
class Ranges:
    """`limits` has the end of each operand's range, and is empty if only weights are quantised."""

    limits: dict[Operand, float]
    factors: dict[str, np.ndarray]
    """For each activation that is smoothed, what its channels are divided by."""
    means: dict[str, np.ndarray] = field(default_factory=dict)
    """The mean of each channel that a convolution reads, by which its bias is corrected."""

    def operand(self, node: ir.Node, value: ir.Value) -> Operand:
        return value.name or "", value.name in self.factors and matrix_of(node) is not None


def matrix_of(node: ir.Node) -> np.ndarray | None:
    """A linear layer's weights, with a row for each channel that it reads."""
    linear = node.op_type in ("Gemm", "MatMul") and not node.attributes.get_int("transA")
    if not linear or (weight := constant_input(node, 1)) is None or weight.ndim != 2:
        return None
    return weight.T if node.attributes.get_int("transB") else weight


def calibrate(
    model: ir.Model,
    names: Collection[str],
    run: Callable[[ir.Model], Iterable[Arrays]],
    methods: Collection[str],
    smoothing: Collection[bool],
) -> dict[tuple[str, bool], Ranges]:
    """The ranges of these nodes' operands, by each method, smoothed or not.

    `run` gives a graph's outputs on each sample in turn. A histogram takes a second call of it.
    """
    if "weight-only" in methods:
        return {("weight-only", False): Ranges({}, {})}
    exposed = model.clone()
    nodes = [node for node in exposed.graph if node.name in names]
    reads = [(n, v) for n in nodes for v in n.inputs[:2] if v is not None and constant(v) is None]
    reads += [(each.node, each.like) for each in neighbours(exposed.graph, names)]
    exposed.graph.outputs[:] = list(dict.fromkeys(value for _, value in reads))
    weights: dict[str, np.ndarray] = {}
    for node, value in reads if any(smoothing) else ():
        if (matrix := matrix_of(node)) is not None:
            name = value.name or ""
            weights[name] = np.maximum(np.abs(matrix).max(1), weights.get(name, 0))
    kinds = {smooth: Ranges({}, dict(weights) if smooth else {}) for smooth in smoothing}
    operands = {smooth: {k.operand(*read) for read in reads} for smooth, k in kinds.items()}
    remove_dead_nodes(exposed)

    images = {value.name or "" for node, value in reads if node.op_type == "Conv"}
    peaks, means = _peaks_and_means(run(exposed), weights, images)
    factors = {name: _factors(peaks[name], weights[name]) for name in weights}
    largest = {
        (name, smoothed): float((peaks[name] / (factors[name] if smoothed else 1)).max())
        for name, smoothed in set().union(*operands.values())
    }
    limits = {"max": largest}
    if others := set(methods) - {"max"}:
        scaled = (
            {(n, s): arrays[n] / factors[n] if s else arrays[n] for n, s in largest}
            for arrays in run(exposed)
        )
        limits |= _by_histogram(scaled, largest, others)
    return {
        (method, smooth): Ranges(
            {o: limits[method][o] for o in own}, factors if smooth else {}, means
        )
        for smooth, own in operands.items()
        for method in methods
        if factors or not smooth or len(operands) == 1
    }


def _peaks_and_means(
    samples: Iterable[Arrays], by_channel: Collection[str], images: Collection[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    peaks, sums, counts = dict[str, np.ndarray](), dict[str, np.ndarray](), Counter[str]()
    for arrays in samples:
        for name, array in arrays.items():
            axes = tuple(range(array.ndim - (name in by_channel)))
            peaks[name] = np.maximum(np.abs(array).max(axes, initial=0), peaks.get(name, 0))
            if not np.isfinite(peaks[name]).all():
                raise UsageError(f"{name!r} has no finite range on the calibration batches")
            if name in images and array.size:
                sums[name] = array.sum((0, *range(2, array.ndim)), float) + sums.get(name, 0)
                counts[name] += array.size // array.shape[1]
    return peaks, {name: total / counts[name] for name, total in sums.items()}


def _factors(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each side is left with the geometric mean of the two peaks, at the activation's own size."""
    sides = (np.maximum(side, side.max() / 1000 or 1) for side in (activations, weights))
    factors = np.sqrt(np.divide(*sides))
    return (factors / np.median(factors)).astype(np.float32)


def _by_histogram(
    samples: Iterable[Mapping[Operand, np.ndarray]], peaks: dict[Operand, float], methods: set[str]
) -> dict[str, dict[Operand, float]]:
    """ONNX Runtime's calibrators, fed one sample at a time so that none is kept."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    collector = HistogramCollector("entropy", False, _BINS, 255, PERCENTILE, "same")
    # Its bins are set by what it sees first.
    collector.collect_value(
        {operand: np.array([peak], np.float32) for operand, peak in peaks.items()}
    )
    for arrays in samples:  # Zero is exact in any range, and half of what a ReLU gives.
        collector.collect_value({operand: x[x != 0] for operand, x in arrays.items()})
    with redirect_stdout(StringIO()):
        found = {method: getattr(collector, f"compute_{method}")() for method in methods}
    return {
        method: {operand: float(np.abs(ends[:2]).max()) for operand, ends in each.items()}
        for method, each in found.items()
    }


def quantize_onnx(
    source: StrPath,
    destination: StrPath,
    precision: str,
    calibration: Iterable[Mapping[str, Any]],
    *,
    exclude: Collection[str] = (),
    method: str = "max",
    smooth: bool = False,
    correct_bias: bool = False,
) -> list[str]:
    """Write `source` with its products in "int8" or "fp8", and return the nodes quantised.

    `calibration` holds batches of inputs by name. `method` sets each activation's range on them:
    "max", "percentile" or "entropy"; "weight-only" needs none. `smooth` first moves the outliers
    of a linear layer's input into its weights, and `correct_bias` takes out of a convolution the
    mean error of its rounded weights. The nodes in `exclude` keep their float arithmetic, and so do
    those that have no fast 8-bit kernel.
    """
    model = load_model(source)
    require_quantizable(model, precision, method)
    if user_path(source).resolve() == user_path(destination).resolve():
        raise UsageError(f"writing {destination} would overwrite its source. Choose another name.")
    if isinstance(exclude, str):
        raise UsageError(f"exclude takes a list of node names: [{exclude!r}]")
    flatten(model)
    require_nodes(model, exclude, "exclude")
    prepare(model, FORMATS[precision][2])
    nodes = [n for n in products(model, weighted=method == "weight-only") if n.name not in exclude]
    if not nodes:
        raise PrecisionError(f"nothing to quantise: no fp32 {', '.join(QUANTIZABLE)} node is left")
    nodes = [node for node in nodes if method == "weight-only" or has_fast_kernel(node, precision)]
    if not (chosen := [node.name or "" for node in nodes]):
        raise PrecisionError(
            f"nothing to quantise. {NO_FAST_KERNEL}, and no other is left. Build it in fp16, or "
            'shrink its weights with method="weight-only".'
        )
    if method != "max" and isinstance(calibration, Iterator):  # It is read twice.
        calibration = list(calibration)
    (ranges,) = calibrate(model, chosen, partial(_run, calibration), [method], [smooth]).values()
    ranges = ranges if correct_bias else replace(ranges, means={})
    save_model(quantized(model, precision, chosen, ranges), destination, source=source)
    return chosen


def require_quantizable(model: ir.Model, precision: str, method: str | None) -> None:
    if precision not in FORMATS:
        raise PrecisionError(f"cannot quantise to {precision!r}. Choose from: {', '.join(FORMATS)}")
    if method and method not in CALIBRATIONS:
        raise UsageError(f"cannot calibrate by {method!r}. Choose from: {', '.join(CALIBRATIONS)}")
    if any(is_standard(node, "DequantizeLinear") for node in model.graph.all_nodes()):
        raise PrecisionError("the graph is quantised already. Start from the float one.")
    if narrow_floats(model):
        raise PrecisionError("quantise the fp32 graph; the build can then put the rest in fp16")


def prepare(model: ir.Model, opset: int) -> bool:
    """Make constants of weights that are, say, transposed first. True if the opset was raised."""
    raised = raise_opset(model, opset)
    operands = ((node, value) for node in products(model) for value in node.inputs[:2] if value)
    if waiting := [n for n, v in operands if constant(v) is None and not depends_on_data(v)]:
        fold_constants(model, waiting)
    return raised


def products(model: ir.Model, *, weighted: bool = False) -> list[ir.Node]:
    """The main graph's fp32 products; or only those with weights, unlike attention's."""
    return [
        node
        for node in model.graph
        if is_standard(node, *QUANTIZABLE)
        and FP32 in {value.dtype for value in (*node.inputs, *node.outputs) if value}
        and depends_on_data(*node.inputs[:2])
        and (not weighted or any(v and constant(v) is not None for v in node.inputs[:2]))
    ]


def quantized(model: ir.Model, precision: str, names: Collection[str], ranges: Ranges) -> ir.Model:
    """A copy with a pair before each operand of these nodes, and before their neighbours."""
    copy, shared = model.clone(), dict[Operand, ir.Value]()
    # TensorRT pools in INT8, and ModelOpt leaves the poolings of an FP8 graph alone.
    beside = neighbours(copy.graph, names, pools=precision == "int8") if ranges.limits else []
    for node in [node for node in copy.graph if node.name in names]:
        assert node.inputs[0] is not None
        name, smoothed = ranges.operand(node, node.inputs[0])
        for slot, value in enumerate(node.inputs[:2]):
            assert value is not None
            if (tensor := constant(value)) is not None:
                array, axis = tensor.numpy(), _channel_axis(node, len(tensor.shape), slot)
                if smoothed:
                    array = array * np.expand_dims(ranges.factors[name], axis or 0)
                    value = add_constant(node.graph, f"{node.name}_smoothed", array)
                peaks = np.abs(array).max(tuple(i for i in range(array.ndim) if i != axis))
                node.replace_input_with(slot, _pair(node, value, precision, peaks, axis))
                if node.op_type == "Conv" and name in ranges.means:
                    _correct_bias(node, array, precision, peaks, ranges.means[name])
            elif ranges.limits:
                if (operand := ranges.operand(node, value)) not in shared:
                    if smoothed:
                        by = add_constant(node.graph, f"{name}_smoothing", 1 / ranges.factors[name])
                        value = _before(node, "Mul", [value, by], f"{name}_smoothed")
                    shared[operand] = _pair(node, value, precision, ranges.limits[operand])
                node.replace_input_with(slot, shared[operand])
    for node, slot, like in beside:
        value = node.inputs[slot]
        assert value is not None
        if (operand := ranges.operand(node, value)) not in shared:
            shared[operand] = _pair(node, value, precision, ranges.limits[like.name or "", False])
        node.replace_input_with(slot, shared[operand])
    copy.graph.sort()  # A neighbour may come before the product whose pair it shares.
    store_codes(() if ranges.limits else copy.graph)
    copy.ir_version = max(copy.ir_version, 9 if precision == "fp8" else 7)
    remove_dead_nodes(copy)
    passes.NameFixPass()(copy)
    return copy


def _correct_bias(
    node: ir.Node, weight: np.ndarray, precision: str, peaks: np.ndarray, means: np.ndarray
) -> None:
    """Inputs after a ReLU are not centred, so the weights' errors shift each output channel.

    Adding that shift to the bias costs nothing (Nagel et al., Data-Free Quantization, 2019).
    """
    node.resize_inputs(3)
    if (bias := node.inputs[2]) is not None and (stored := constant(bias)) is None:
        return
    steps = _steps(peaks, precision).reshape(-1, *[1] * (weight.ndim - 1))
    error = weight - steps * codes_of(weight, steps, FORMATS[precision][0]).astype(np.float32)
    groups = node.attributes.get_int("group", 1)
    by_group = error.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(3)
    shift = np.einsum("goi,gi->go", by_group, means.reshape(groups, -1)).ravel()
    shift += stored.numpy() if bias is not None and stored else 0
    corrected = add_constant(node.graph, f"{node.name}_bias", shift.astype(np.float32))
    node.replace_input_with(2, corrected)


def _steps(peaks: Any, precision: str) -> np.ndarray:
    return np.asarray(np.where(peaks > 0, peaks / FORMATS[precision][1], 1), np.float32)


def _channel_axis(node: ir.Node, rank: int, slot: int) -> int | None:
    """The axis of a weight along which the output's channels lie."""
    if slot == 0 or rank < 2:
        return None
    first = node.op_type == "Conv" or node.attributes.get_int("transB")
    return 0 if first else 1 if node.op_type == "ConvTranspose" else rank - 1


def _pair(
    node: ir.Node, value: ir.Value, precision: str, peaks: Any, axis: int | None = None
) -> ir.Value:
    dtype, name, steps = FORMATS[precision][0], value.name, _steps(peaks, precision)
    given = [add_constant(node.graph, f"{name}_scale", steps)]
    given.append(add_constant(node.graph, f"{name}_zero", np.zeros(steps.shape, dtype.numpy())))
    along = {} if axis is None else {"axis": axis}
    codes = _before(node, "QuantizeLinear", [value, *given], f"{name}_codes", **along)
    codes.dtype = dtype
    return _before(node, "DequantizeLinear", [codes, *given], f"{name}_rounded", **along)


def _before(
    node: ir.Node, op_type: str, inputs: list[ir.Value], name: str, **more: Any
) -> ir.Value:
    result = ir.val(name, FP32, inputs[0].shape)
    node.prepend(ir.node(op_type, inputs, more, outputs=[result], name=name))
    return result


def _run(batches: Iterable[Mapping[str, Any]], model: ir.Model) -> Iterator[Arrays]:
    """The outputs on each batch. One that would give a false range is refused."""
    names, count = sorted(value.name or "" for value in fed_inputs(model.graph)), 0
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise UsageError(f"calibration is a list of batches, each a dict of {names}")
    with as_file(model) as path:
        run = None
        for count, batch in enumerate(batches, 1):
            where = f"calibration batch {count - 1}"
            if not isinstance(batch, Mapping) or set(batch) != set(names):
                found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
                raise UsageError(f"{where} must be a dict of {names}, not {found}")
            arrays = {name: to_numpy(value) for name, value in batch.items()}
            if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
                raise UsageError(f"{where} has NaN or inf in {bad}")
            try:
                run = run or open_as_written(path)
                outputs = run(arrays)
            except Exception as error:
                raise UsageError(f"cannot calibrate on {where}: {summary(error)}") from error
            yield outputs
    if not count:
        raise UsageError("calibration has no batches, so there is no range to measure")
