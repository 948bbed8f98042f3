"""The operators that run outside TensorRT, and give a large graph its reference."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import labkit
from labkit.base.comparing import faults
from labkit.engine.runtime.torch_graph import TorchGraph
from labkit.engine.runtime.torch_ops import OPERATORS
from labkit.graph.analysis import flatten

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def load(model, device):
    model.opset_imports[""] = max(13, model.opset_imports[""])  # Older ones have not changed.
    flatten(model)
    return TorchGraph(model, torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
def test_every_operator_gives_what_onnx_expects(device):
    wrong, in_torch = {}, set()
    for test in labkit.node_tests(operators=",".join(OPERATORS)):
        graph = load(ir.from_proto(test.model), device)
        (step,) = graph._steps
        if step.function is None:
            continue
        step._in_onnx_runtime = lambda *_: {}  # ONNX Runtime is not what is tested.
        found = dict(graph.values({name: a.copy() for name, a in test.inputs.items()}))
        if found.keys() >= test.expected.keys():
            in_torch.add(test.operator)
            if problems := faults(found, test.expected, 1e-4):
                wrong[test.name] = problems
    assert wrong == {}
    assert set(OPERATORS) - in_torch == {"Cast", "DequantizeLinear", "Einsum", "QuantizeLinear"}


QUANTISED = """g (float[4,6] x) => (float[4,6] y) {
    codes = QuantizeLinear <axis = 1> (x, scale, zero)
    y = DequantizeLinear <axis = 1> (codes, scale, zero) }"""
BOXES = """g (float[1,300,4] boxes, float[1,1,300] scores) => (int64[n,3] kept) {
    most = Constant <value_ints = [1000]> ()
    overlap = Constant <value_floats = [0.3]> ()
    kept = NonMaxSuppression(boxes, scores, most, overlap) }"""
BRANCH = """g (float[4,6] x) => (float[4,6] y) {
    total = ReduceSum <keepdims = 0> (x)
    limit = Constant <value_float = LIMIT> ()
    large = Greater(total, limit)
    y = If(large) <
        then_branch = a () => (float[4,6] up) { two = Constant <value_float = 2.0> ()
            up = Mul(x, two) },
        else_branch = b () => (float[4,6] down) { down = Neg(x) }> }"""
ONE_BOUND = """g (float[4,6] x) => (float[4,6] y) {
    level = Constant <value_float = 0.5> ()
    y = Clip(x, level, level) }"""
MIXED = """g (float[n,3,3] x) => (float[n] y, float[n,3,3] same) {
    determinants = Det(x)
    rows = Shape <end = 1> (x)
    flat = Reshape(determinants, rows)
    y = Relu(flat)
    same = Identity(x) }"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("text", "shapes", "zero", "waits"),
    [
        (QUANTISED, {"x": (4, 6)}, ir.DataType.INT8, False),
        (QUANTISED, {"x": (4, 6)}, ir.DataType.FLOAT8E4M3FN, False),
        (BOXES, {"boxes": (1, 300, 4), "scores": (1, 1, 300)}, None, False),
        (BRANCH.replace("LIMIT", "99.0"), {"x": (4, 6)}, None, True),
        (BRANCH.replace("LIMIT", "-99.0"), {"x": (4, 6)}, None, True),
        (ONE_BOUND, {"x": (4, 6)}, None, False),
        (MIXED, {"x": (20, 3, 3)}, None, True),
    ],
    ids=[
        "int8",
        "fp8",
        "boxes",
        "else",
        "then",
        "one tensor for both bounds",
        "one node in ONNX Runtime",
    ],
)
def test_a_graph_gives_what_onnx_runtime_does(graph_file, device, text, shapes, zero, waits):
    weights = {}
    if zero:
        scale = np.linspace(0.002, 0.02, 6, dtype=np.float32)
        weights = {"scale": scale, "zero": np.zeros(6, zero.numpy())}
    path, random = graph_file(text, **weights), np.random.default_rng(0)
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    given = {name: torch.tensor(array, device=device) for name, array in inputs.items()}
    graph = load(ir.load(path), device)
    outputs = graph.run(given)
    assert faults(outputs, labkit.run_onnx(path, inputs), 1e-5) == []
    assert graph.waits == waits and graph.in_onnx_runtime == (text == MIXED)
    assert {x.device.type for x in outputs.values()} == {device}
    assert not {x.data_ptr() for x in outputs.values()} & {x.data_ptr() for x in given.values()}
