"""Each faster spelling computes what the graph did."""

import numpy as np
import onnx_ir as ir
import pytest

import labkit
from labkit.graph.analysis import WIDE, flatten, marked
from labkit.graph.spelling import FASTER, FP32_SUMS, respell

RANDOM = np.random.default_rng(0)


def randn(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def respelled(path, x, spellings=FASTER, spared=(), limit=2e-6):
    model = ir.load(path)
    flatten(model)
    respell(model, spellings, spared)
    ir.save(model, other := path.with_name("respelled.onnx"))
    found = labkit.compare(labkit.run_onnx(other, {"x": x}), labkit.run_onnx(path, {"x": x}))
    assert found.nrmse < limit
    return model


def kinds(model):
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride", "pads", "becomes"),
    [
        ((16, 20), (7, 7), 2, [3, 3, 3, 3], (8, 16, 4, 4)),
        ((16, 20), (3, 3), 2, [1, 1, 1, 1], (8, 16, 2, 2)),
        ((16, 20), (3, 3), 2, [0, 0, 1, 1], (8, 16, 2, 2)),
        ((16, 20), (3, 3), 2, [0, 0, 0, 0], (8, 16, 2, 2)),
        ((16, 20), (7, 5), 4, [3, 2, 3, 0], (8, 48, 2, 2)),
        ((16, 20), (1, 1), 2, [0, 0, 0, 0], (8, 3, 1, 1)),
        ((28, 14), (14, 14), 14, [0, 0, 0, 0], (784, 8)),
        ((4, 8, 8), (4, 4, 4), 4, [0] * 6, (192, 8)),
        ((15, 20), (3, 3), 2, [1, 1, 1, 1], (8, 3, 3, 3)),
        ((4, 8, 8), (3, 3, 3), 2, [1] * 6, (8, 3, 3, 3, 3)),
    ],
)
def test_a_first_convolution_is_folded(graph_file, sizes, kernel, stride, pads, becomes):
    given, made = ",".join(map(str, sizes)), ",".join("?" * len(sizes))
    text = f"""g (float[n,3,{given}] x) => (float[n,8,{made}] y)
        {{ y = Conv <strides = {[stride] * len(sizes)}, pads = {pads}> (x, w, b) }}"""
    model = respelled(graph_file(text, w=randn(8, 3, *kernel), b=randn(8)), randn(2, 3, *sizes))
    assert model.graph.node("make_y").inputs[1].shape == becomes


LAYER = """g (float[n,5,16] x) => (float[n,5,8] y) {
    product = MatMul(x, w)  biased = Add(product, b)
    scaled = Mul(biased, scale)  y = Gelu(scaled) }"""


def test_a_layer_scale_goes_into_the_weights_and_gelu_loses_its_erf(graph_file):
    path = graph_file(LAYER, w=randn(16, 8), b=randn(8), scale=randn(8))
    model = respelled(path, randn(3, 5, 16), limit=2e-5)
    assert "Gelu" not in kinds(model) and "make_scaled" not in [node.name for node in model.graph]
    assert respelled(path, randn(3, 5, 16), spared={"make_scaled", "make_y"}).graph.node(
        "make_scaled"
    )
    assert "Gelu" in kinds(respelled(path, randn(3, 5, 16), spared={"make_y"}))


def test_a_scale_that_fp16_weights_could_not_hold_stays(graph_file):
    path = graph_file(LAYER, w=randn(16, 8), b=randn(8), scale=np.full(8, 1e-6, np.float32))
    assert respelled(path, randn(3, 5, 16), spared={"make_y"}).graph.node("make_scaled")


def test_gelu_is_within_fp16s_rounding_everywhere(graph_file):
    x = np.concatenate([np.linspace(-9, 9, 1998), [-6e4, 6e4]]).astype(np.float32)
    path = graph_file("g (float[2000] x) => (float[2000] y) { y = Gelu(x) }")
    respelled(path, x)
    before, after = (labkit.run_onnx(p, {"x": x}) for p in (path, path.with_name("respelled.onnx")))
    assert np.abs(after["y"] - before["y"]).max() < 3e-5


def test_sums_go_to_fp32_through_the_bias(graph_file):
    path = graph_file(LAYER, w=randn(16, 8), b=randn(8), scale=randn(8))
    model = respelled(path, randn(3, 5, 16), FP32_SUMS)
    assert len(marked(model.graph, WIDE)) == 1
    assert len(model.graph.node("make_product").inputs[0].shape) == 2
    text = "g (float[1,8,6,6] x) => (float[1,4,4,4] y) { y = Conv(x, w, b) }"
    model = respelled(
        graph_file(text, w=randn(4, 8, 3, 3), b=randn(4)), randn(1, 8, 6, 6), FP32_SUMS
    )
    assert len(marked(model.graph, WIDE)) == 1 and len(model.graph.node("make_y").inputs) == 2


@pytest.mark.parametrize(
    ("sizes", "body"),
    [
        ((3, 5, 16), "y = MatMul(x, w)"),
        ((3, 5, 8), "t = Transpose(w)\n y = MatMul(x, t)"),
        ((5, 16), "y = Gemm(x, w, b)"),
        ((5, 8), "y = Gemm<transB=1>(x, w)"),
    ],
)
def test_so_do_those_of_a_gemm_and_of_a_layer_without_a_bias(graph_file, sizes, body):
    axes = ",".join(["n", *map(str, sizes[1:])])
    text = f"g (float[{axes}] x) => (float[{','.join('?' * len(sizes))}] y) {{ {body} }}"
    weights = {"w": randn(16, 8)} | ({"b": randn(8)} if "b)" in body else {})
    model = respelled(graph_file(text, **weights), randn(*sizes), FP32_SUMS)
    (wide,) = (node for node in model.graph if node.name in marked(model.graph, WIDE))
    assert wide.op_type == "Add" and wide.inputs[0].producer().op_type in ("MatMul", "Gemm")


def test_a_mask_that_hides_nothing_goes(graph_file):
    text = """g (float[2,4] x) => (float[2,4] y) {
        visible = Greater(row, low)  mask = Where(visible, zero, low)
        masked = Add(x, mask)  y = Softmax(masked) }"""
    weights = {"row": randn(4), "low": np.float32([-1e9]), "zero": np.float32([0])}
    assert kinds(respelled(graph_file(text, **weights), randn(2, 4))) == ["Softmax"]
    weights["row"][0] = -2e9
    assert kinds(respelled(graph_file(text, **weights), randn(2, 4))) == ["Add", "Softmax"]
