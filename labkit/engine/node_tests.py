"""Which of ONNX's node tests are taken, in what form, and why an operator has none."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx

from labkit.base.records.operators import ORDINARY
from labkit.base.worker import Worker
from labkit.errors import UsageError
from labkit.graph.analysis import OLDER_ONNX

_LEFT_OUT = re.compile("training|random|bernoulli")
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
    available: int = 1
    """How many tests its operator has."""

    def __str__(self) -> str:
        return onnx.printer.to_text(self.model.graph)


def node_tests(per_operator: int | None = None, operators: str = "") -> list[NodeTest]:
    """Those on float32, int32, int64 and bool tensors that neither train nor draw random numbers.

    With `per_operator`, so many of each operator's, spread evenly over them, and any that stands
    for its ordinary use. With `operators`, such as "Resize,Trilu", only theirs.
    """
    if (per_operator or 0) < 0:
        raise UsageError(f"per_operator is a number of tests, or 0 for all; not {per_operator}")
    chosen = []
    for operator in _named(operators):
        every = _all_tests()[0].get(operator, [])
        tests = [test for test in every if not test.name.endswith(ORDINARY)]
        count = min(per_operator or len(tests), len(tests))
        chosen += [tests[index * len(tests) // count] for index in range(count)]
        chosen += every[len(tests) :]
    return chosen


def untested_operators(tests: Sequence[NodeTest], operators: str = "") -> dict[str, str]:
    """Each of ONNX's operators, or of those named, that none of `tests` is about, and why."""
    names, tested = _named(operators), {test.operator for test in tests}
    reasons = _all_tests()[1]
    return {name: reasons.get(name, "this run left it out") for name in names if name not in tested}


def _named(operators: str) -> list[str]:
    known = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
    names = operators.replace(",", " ").split()
    for name in names:
        if name.lower() not in known:
            near = [known[each] for each in difflib.get_close_matches(name.lower(), known)]
            hint = f"Did you mean {' or '.join(near)}?" if near else "Write them like Resize,Trilu."
            raise UsageError(f"onnx {onnx.__version__} has no operator {name!r}. {hint}")
    return sorted({known[name.lower()] for name in names or known})


@cache
def _all_tests() -> tuple[dict[str, list[NodeTest]], dict[str, str]]:
    """By operator: its tests, or else why it has none."""
    # onnx collects once in a process, only for the operator that the first caller names, and
    # seeds NumPy as it does so.
    with Worker() as worker:
        return worker.call(_collect)


def _collect() -> tuple[dict[str, list[NodeTest]], dict[str, str]]:
    from onnx.backend.test.case.node import collect_testcases

    cases: dict[str, list[Any]] = {}
    collected: list[Any] = collect_testcases(None)
    for case in sorted(collected, key=lambda case: case.name):
        if "expanded" not in case.name:
            cases.setdefault(case.model.graph.node[0].op_type, []).append(case)
    found, reasons = {}, {}
    for operator in _named(""):
        own = cases.get(operator, [])
        if tests := [_as_a_model_has_it(case) for case in own if _usable(case)]:
            tests += _ordinary_use(tests)
            found[operator] = [replace(test, available=len(tests)) for test in tests]
        else:
            reasons[operator] = _why_not(own)
    return found, reasons


def _usable(case: Any) -> bool:
    arrays = [array for side in case.data_sets[0] for array in side]
    plain = all(isinstance(a, np.ndarray | np.generic) and a.dtype.name in _TYPES for a in arrays)
    return plain and not _trains_or_draws(case) and (OLDER_ONNX or case.name != _DISPUTED)


def _trains_or_draws(case: Any) -> bool:
    return bool(_LEFT_OUT.search(f"{case.name} {case.model.graph.node[0].domain}"))


def _why_not(cases: Sequence[Any]) -> str:
    if not cases:
        return "onnx has no node test of it"
    if all(map(_trains_or_draws, cases)):
        return "it is for training, or draws random numbers"
    values = [v for case in cases for v in (*case.model.graph.input, *case.model.graph.output)]
    types = dict.fromkeys(_type_name(value.type) for value in values)
    others = " or ".join([name for name in types if name not in _TYPES][:3])
    return f"its tests all use types that the map leaves out, such as {others}"


def _type_name(kind: onnx.TypeProto) -> str:
    if not kind.HasField("tensor_type"):
        return "sequences"
    name = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type).name
    return "strings" if name == "object" else name


def _ordinary_use(tests: Sequence[NodeTest]) -> list[NodeTest]:
    """If every test asks for optional outputs, as models seldom do: the plainest, without them."""
    if any(len(test.expected) == 1 for test in tests):
        return []
    test = min(tests, key=lambda test: len(test.model.graph.node[0].attribute))
    (model := onnx.ModelProto()).CopyFrom(test.model)
    first, *others = _schema(model).outputs
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    if first.option == optional or {each.option for each in others} != {optional}:
        return []
    del model.graph.node[0].output[1:], model.graph.output[1:]
    expected = dict(list(test.expected.items())[:1])
    return [replace(test, name=test.name + ORDINARY, model=model, expected=expected)]


def _schema(model: onnx.ModelProto) -> onnx.defs.OpSchema:
    node = model.graph.node[0]
    opset = next(each.version for each in model.opset_import if each.domain == node.domain)
    return onnx.defs.get_schema(node.op_type, opset, node.domain)


def _as_a_model_has_it(case: Any) -> NodeTest:
    (model := onnx.ModelProto()).CopyFrom(case.model)
    graph, node, (given, expected) = model.graph, model.graph.node[0], case.data_sets[0]
    node.name, model.ir_version = node.op_type, max(model.ir_version, 4)
    inputs = {value.name: np.asarray(a) for value, a in zip(graph.input, given, strict=True)}
    formal = [each.name for each in _schema(model).inputs]
    for slot, (name, role) in enumerate(zip(node.input, formal, strict=False)):
        by_place = (role == "B" and slot > 1) or (role == "K" and node.op_type == "TopK")
        if name in inputs and (role in _CONSTANTS or by_place):
            graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
            graph.input.remove(next(value for value in graph.input if value.name == name))
    outputs = {value.name: np.asarray(a) for value, a in zip(graph.output, expected, strict=True)}
    return NodeTest(case.name.removeprefix("test_"), node.op_type, model, inputs, outputs)
