"""Calibrated INT8 and FP8, as the QuantizeLinear and DequantizeLinear pairs that TensorRT fuses.

ONNX Runtime's quantiser measures the ranges and places the pairs. Its defaults suit a CPU, so
they are changed: every zero point is 0, weights have a scale for each output channel, biases
stay floats, and only what goes into a product is quantised, never what comes out of it.
"""

import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from labkit.errors import LabkitError, PrecisionError, UsageError, summary
from labkit.files import StrPath, user_path
from labkit.graph.analysis import (
    fed_inputs,
    flatten,
    is_standard,
    narrow_floats,
    node_names,
    remove_dead_nodes,
)
from labkit.graph.model_file import load_model, save_model
from labkit.numerics import to_numpy

# The type, its largest value, and the first opset that has it with a scale for each channel.
FORMATS = {"int8": (ir.DataType.INT8, 127, 13), "fp8": (ir.DataType.FLOAT8E4M3FN, 448, 19)}
_PRODUCTS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_FOR_TENSORRT = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,  # The weights stay floats in the file; the builder rounds them.
    "OpTypesToExcludeOutputQuantization": _PRODUCTS,
    "QDQOpTypePerChannelSupportToAxis": {"MatMul": -1},
}
# Without this mark, the quantiser logs advice to infer shapes first, which `flatten` has done.
_PREPARED = {"onnx.quant.pre_process": "onnxruntime.quant"}


def quantize_onnx(
    source: StrPath,
    destination: StrPath,
    precision: str,
    calibration: Iterable[Mapping[str, Any]],
    *,
    exclude: Collection[str] = (),
) -> list[str]:
    """Write `source` with its products in "int8" or "fp8", and return the nodes quantised.

    `calibration` holds batches of inputs by name. The largest magnitude that a tensor reaches on
    them becomes the end of its range. The nodes named in `exclude` keep their float arithmetic.
    """
    model = load_model(source)
    _require_quantizable(model, precision)
    if user_path(source).resolve() == user_path(destination).resolve():
        raise UsageError(f"writing {destination} would overwrite its source. Choose another name.")
    flatten(model)
    chosen = _chosen_nodes(model, exclude)
    with tempfile.TemporaryDirectory(prefix="labkit-quantize-") as scratch:
        marked = model.clone()
        marked.metadata_props.update(_PREPARED)
        prepared, result = Path(scratch) / "float.onnx", Path(scratch) / "int8.onnx"
        save_model(marked, prepared)
        try:
            quantization.quantize_static(
                prepared,
                result,
                _Batches(model, calibration),
                op_types_to_quantize=_PRODUCTS,
                nodes_to_quantize=chosen,
                per_channel=True,
                use_external_data_format=prepared.with_name("float.onnx.data").exists(),
                extra_options=dict(_FOR_TENSORRT),
            )
        except LabkitError:
            raise
        except Exception as error:
            raise UsageError(f"ONNX Runtime cannot calibrate {source}: {summary(error)}") from error
        quantized = load_model(result)
        _require_finite_ranges(quantized)
        _restore(quantized, model)
        if precision == "fp8":
            _int8_to_fp8(quantized)
        quantized.graph.sort()
        remove_dead_nodes(quantized)
        save_model(quantized, destination)
    return chosen


class _Batches(quantization.CalibrationDataReader):
    """Hands the batches over one at a time, and refuses those that would give a false range."""

    def __init__(self, model: ir.Model, batches: Iterable[Mapping[str, Any]]) -> None:
        self.names = sorted(value.name or "" for value in fed_inputs(model.graph))
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            raise UsageError(f"calibration is a list of batches, each a dict of {self.names}")
        self.batches, self.count = iter(batches), 0

    def get_next(self) -> dict[str, np.ndarray] | None:
        for batch in self.batches:
            where = f"calibration batch {self.count}"
            if not isinstance(batch, Mapping) or set(batch) != set(self.names):
                found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
                raise UsageError(f"{where} must be a dict of {self.names}, not {found}")
            arrays = {name: to_numpy(value) for name, value in batch.items()}
            if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
                raise UsageError(f"{where} has NaN or inf in {bad}")
            self.count += 1
            return arrays
        if not self.count:
            raise UsageError("calibration has no batches, so there is no range to measure")
        return None


def _require_quantizable(model: ir.Model, precision: str) -> None:
    if precision not in FORMATS:
        raise PrecisionError(f"cannot quantise to {precision!r}. Choose from: {', '.join(FORMATS)}")
    opset, needed = model.opset_imports.get("", 0), FORMATS[precision][2]
    if opset < needed:
        raise PrecisionError(f"{precision} needs opset {needed} or later; the graph has {opset}")
    if any(is_standard(node, "DequantizeLinear") for node in model.graph.all_nodes()):
        raise PrecisionError("the graph is quantised already. Start from the float one.")
    if narrow_floats(model):
        raise PrecisionError("quantise the fp32 graph; the build can then put the rest in fp16")


def _chosen_nodes(model: ir.Model, exclude: Collection[str]) -> list[str]:
    if isinstance(exclude, str):
        raise UsageError(f"exclude takes a list of node names: [{exclude!r}]")
    if unknown := set(exclude) - node_names(model):
        raise UsageError(f"exclude names nodes that the graph does not have: {sorted(unknown)}")
    chosen = [
        node.name or ""
        for node in model.graph
        if is_standard(node, *_PRODUCTS)
        and node.name not in exclude
        and node.outputs[0].dtype == ir.DataType.FLOAT
    ]
    if not chosen:
        raise PrecisionError(f"nothing to quantise: no fp32 {', '.join(_PRODUCTS)} node is left")
    return chosen


def _require_finite_ranges(model: ir.Model) -> None:
    for node in model.graph:
        if is_standard(node, "QuantizeLinear"):
            tensor, scale = node.inputs[:2]
            assert tensor and scale and scale.const_value is not None
            if not np.isfinite(scale.const_value.numpy()).all():
                raise UsageError(f"{tensor.name!r} has no finite range on the calibration batches")


def _restore(quantized: ir.Model, model: ir.Model) -> None:
    """Take back what the quantiser changes besides the pairs."""
    quantized.metadata_props.clear()
    quantized.metadata_props.update(model.metadata_props)
    quantized.opset_imports.clear()
    quantized.opset_imports.update(model.opset_imports)
    # It sets a Gemm's beta to 1, as if that had gone into the scale of a quantised bias.
    betas = {node.name: node.attributes.get("beta") for node in model.graph}
    for node in quantized.graph:
        if beta := betas.get(node.name):
            node.attributes["beta"] = beta


def _int8_to_fp8(model: ir.Model) -> None:
    """The same ranges, mapped onto FP8's.

    ONNX Runtime's own FP8 mode scales by the standard deviation, which says nothing of the peak.
    """
    dtype, largest, _ = FORMATS["fp8"]
    quantizers = [node for node in model.graph if is_standard(node, "QuantizeLinear")]
    for node in quantizers:
        node.outputs[0].dtype = dtype
    for scale, zero in {tuple(node.inputs[1:]) for node in quantizers}:
        assert scale and zero and scale.const_value is not None
        steps = np.asarray(scale.const_value.numpy() * FORMATS["int8"][1] / largest, np.float32)
        scale.const_value = ir.tensor(steps, name=scale.name)
        zero.const_value = ir.tensor(np.zeros(steps.shape, dtype.numpy()), name=zero.name)
        zero.dtype = dtype
