"""The known traps, as they show in a graph. Whether one is live here is for TensorRT to say."""

import numpy as np
import onnx
import onnx_ir as ir

from labkit.check.findings import Finding, finding
from labkit.graph.analysis import constant, fed_inputs, is_standard, subgraphs
from labkit.graph.uint8 import handles_uint8

MOST_TOP_K = 3840
_SIZED_BY_DATA = {"NonZero": (0,), "Unique": (0,), "Compress": (1,), "NonMaxSuppression": (0, 1)}


def trap_at(node: ir.Node) -> Finding | None:
    """The trap that this node would explain, if TensorRT refused it."""
    code, what = _trap(node) or (None, None)
    return finding(code, node, f"{node.op_type} {what}.") if code else None


def certain_traps(model: ir.Model) -> list[Finding]:
    """The faults that no TensorRT release makes good."""
    found, variable = [], set(fed_inputs(model.graph))
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        if not is_standard(node, "Shape", "Size") and not variable.isdisjoint(inputs):
            variable.update(node.outputs)
        for body in subgraphs(node):
            variable.update((*body.inputs, *node.outputs))
        if not is_standard(node):
            continue
        if any(node.inputs[i] in variable for i in _SIZED_BY_DATA.get(node.op_type, ())):
            message = (
                f"The size of {node.op_type}'s result depends on the data. No CUDA graph can hold "
                "it, and labkit cannot run it."
            )
            found.append(finding("data-dependent-shape", node, message))
        if node.op_type == "Mul" and (infinite := next(filter(_is_infinite, inputs), None)):
            message = (
                f"The constant {infinite.name!r} is infinite, and zero times that is NaN. "
                "A large mask value becomes so when a model is cast to fp16."
            )
            found.append(finding("infinite-constant", node, message))
    return found


def _trap(node: ir.Node) -> tuple[str, str] | None:
    if not is_standard(node) or not onnx.defs.has(node.op_type):
        return "unknown-operator", f"of the domain {node.domain!r} is not an ONNX operator"
    if handles_uint8(node):
        return "uint8-inside", "works on uint8, which TensorRT has only for inputs and outputs"
    attributes, first = node.attributes, node.inputs[0] if node.inputs else None
    match node.op_type:
        case "GridSample" if first is not None and _rank(first) == 5:
            return "grid-sample-5d", "samples a volume"
        case "Resize" if attributes.get_int("antialias"):
            return "resize-antialias", "asks for antialiasing"
        case "BatchNormalization" if attributes.get_int("training_mode") or len(node.outputs) > 1:
            return "batchnorm-training", "was exported in training mode"
        case "TopK" if (k := _top_k(node)) > MOST_TOP_K:
            return "topk-too-large", f"asks for {k} values, and TensorRT gives {MOST_TOP_K} at most"
        case "ScatterND" | "ScatterElements" if (
            attributes.get_string("reduction", "none") != "none"
        ):
            return "scatter-reduction", f"reduces by {attributes.get_string('reduction')}"
        case "If":
            for pair in zip(*(body.outputs for body in subgraphs(node)), strict=False):
                if len(ranks := sorted({*map(_rank, pair)} - {-1})) > 1:
                    return "if-rank-mismatch", f"has branches of rank {ranks[0]} and {ranks[1]}"
    return None


def _rank(value: ir.Value) -> int:
    return -1 if value.shape is None else len(value.shape)


def _top_k(node: ir.Node) -> int:
    given = node.inputs[1] if len(node.inputs) > 1 else None
    if given is not None and (tensor := constant(given)) is not None:
        return int(tensor.numpy().max(initial=0))
    shape, axis = node.outputs[0].shape, node.attributes.get_int("axis", -1)
    return size if shape and isinstance(size := shape[axis], int) else 0


def _is_infinite(value: ir.Value) -> bool:
    tensor = constant(value)
    floats = tensor is not None and tensor.dtype.is_floating_point()
    return bool(floats and tensor is not None and np.isinf(tensor.numpy()).any())
