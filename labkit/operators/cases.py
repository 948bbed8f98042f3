"""ONNX's node tests, from the installed onnx package, in the form in which models hold them."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx

from labkit.errors import UsageError
from labkit.graph.analysis import OLDER_ONNX
from labkit.isolate import Worker

_LEFT_OUT = re.compile("expanded|training|random|bernoulli")
# From onnx 1.24 its answer counts places beyond the padding, which ONNX Runtime and torch do not.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_TYPES = {"float32", "int32", "int64", "bool"}
# The inputs that are sizes, axes or weights, by ONNX's names. A test feeds them, and a model has
# them as constants, which is what TensorRT asks for.
_CONSTANTS = {
    *("axes", "axis", "block_shape", "depth", "dft_length", "ends", "frame_length", "frame_step"),
    *("image_shape", "k", "output_shape", "pads", "ratio", "repeats", "roi", "scales", "shape"),
    *("size", "sizes", "split", "starts", "steps", "W", "R", "P", "scale", "Scale", "bias"),
    *("input_mean", "input_var", "max_output_boxes_per_class", "iou_threshold", "score_threshold"),
    *("num_mel_bins", "sample_rate", "lower_edge_hertz", "upper_edge_hertz", "window"),
    *("start", "limit", "delta"),
}


@dataclass(frozen=True)
class NodeTest:
    """A graph of one node, with inputs and the outputs that ONNX expects."""

    name: str
    operator: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]

    def __str__(self) -> str:
        return onnx.printer.to_text(self.model.graph)


def node_tests(per_operator: int | None = None) -> list[NodeTest]:
    """Those on float32, int32, int64 and bool tensors that neither train nor draw random numbers.

    With `per_operator`, at most so many of each operator's, spread evenly over them.
    """
    if (per_operator or 0) < 0:
        raise UsageError(f"per_operator is a number of tests, or 0 for all; not {per_operator}")
    by_operator: dict[str, list[NodeTest]] = {}
    for test in _all_tests():
        by_operator.setdefault(test.operator, []).append(test)
    chosen = []
    for _, tests in sorted(by_operator.items()):
        count = min(per_operator or len(tests), len(tests))
        chosen += [tests[index * len(tests) // count] for index in range(count)]
    return chosen


@cache
def _all_tests() -> list[NodeTest]:
    # onnx collects once in a process, only for the operator that the first caller names, and
    # seeds NumPy as it does so.
    with Worker() as worker:
        return worker.call(_collect)


def _collect() -> list[NodeTest]:
    from onnx.backend.test.case.node import collect_testcases

    cases = collect_testcases(None)
    return [
        _as_a_model_has_it(case) for case in sorted(cases, key=lambda c: c.name) if _usable(case)
    ]


def _usable(case: Any) -> bool:
    arrays = [array for side in case.data_sets[0] for array in side]
    plain = all(isinstance(a, np.ndarray | np.generic) and a.dtype.name in _TYPES for a in arrays)
    left_out = _LEFT_OUT.search(f"{case.name} {case.model.graph.node[0].domain}")
    return plain and not left_out and (OLDER_ONNX or case.name != _DISPUTED)


def _as_a_model_has_it(case: Any) -> NodeTest:
    (model := onnx.ModelProto()).CopyFrom(case.model)
    graph, node, (given, expected) = model.graph, model.graph.node[0], case.data_sets[0]
    node.name, model.ir_version = node.op_type, max(model.ir_version, 4)
    inputs = {value.name: np.asarray(a) for value, a in zip(graph.input, given, strict=True)}
    opset = next(each.version for each in model.opset_import if each.domain == node.domain)
    formal = [each.name for each in onnx.defs.get_schema(node.op_type, opset, node.domain).inputs]
    for slot, (name, role) in enumerate(zip(node.input, formal, strict=False)):
        by_place = (role == "B" and slot > 1) or (role == "K" and node.op_type == "TopK")
        if name in inputs and (role in _CONSTANTS or by_place):
            graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
            graph.input.remove(next(value for value in graph.input if value.name == name))
    outputs = {value.name: np.asarray(a) for value, a in zip(graph.output, expected, strict=True)}
    return NodeTest(case.name.removeprefix("test_"), node.op_type, model, inputs, outputs)
