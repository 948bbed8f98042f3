"""A confident model's log-probabilities stay finite, in every opset and in fp16."""

import numpy as np
import onnx
import pytest
import torch
from rewriting import assert_exact, assert_same, rewritten
from rounding import halved, run

import labkit

SCORES = np.random.default_rng(0).normal(size=(2, 5, 7)).astype("f") * 100


def graph(graph_file, node="LogSoftmax", opset=20):
    return graph_file(f"g (float[N,T,C] x) => (float[N,T,C] y) {{ y = {node}(x) }}", opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 18, 20])
@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=1>", "<axis=2>"])
def test_the_rewrite_is_exact_and_keeps_the_opset(graph_file, opset, axis):
    path = graph(graph_file, f"LogSoftmax{axis}", opset)
    assert_exact(path, {"x": SCORES})
    assert [each.version for each in onnx.load(rewritten(path)).opset_import] == [opset]


def test_a_masked_score_stays_minus_infinity(graph_file):
    masked = np.where(np.arange(7) % 3, SCORES, -np.inf).astype("f")
    expected = torch.from_numpy(masked).log_softmax(-1).numpy()
    assert_exact(graph(graph_file), {"x": masked}, {"y": expected})


def test_it_holds_in_fp16(graph_file):
    actual = run(halved(rewritten(graph(graph_file)))[0], {"x": SCORES})
    assert_same(actual, {"y": torch.from_numpy(SCORES).log_softmax(-1).numpy()}, "fp16")


def test_a_sure_class_keeps_its_tiny_loss_and_a_vocabulary_of_ties_is_counted(graph_file):
    sure, ties = np.float32([[[0, -18, -18]]]), np.zeros((1, 1, 151_936), "f")
    assert labkit.run_onnx(rewritten(graph(graph_file)), {"x": sure})["y"][
        0, 0, 0
    ] == pytest.approx(-2 * np.exp(-18), abs=1e-12)
    path = graph_file("g (float[1,1,C] x) => (float[1,1,C] y) { t = Tanh(x)\n y = LogSoftmax(t) }")
    assert_same(run(halved(rewritten(path))[0], {"x": ties}), {"y": ties - np.log(151_936)}, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("classes", "spread"), [(5, 1), (7, 100), (33, 5), (151_936, 0.01)])
def test_the_engine_is_right_with_no_option(graph_file, precision, classes, spread):
    path = graph_file("g (float[N,T,C] x) => (float[N,T,C] y) { r = Relu(x)\n y = LogSoftmax(r) }")
    x = np.random.default_rng(0).normal(0, spread, (3, 4, classes)).astype("f")
    actual = labkit.build_and_run(path, {"x": x}, precision=precision, profiles={"x": x.shape})
    assert_same(actual, {"y": torch.from_numpy(x).relu().log_softmax(-1).numpy()}, precision)
