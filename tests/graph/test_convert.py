import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from rounding import halved, run

import labkit
from labkit.errors import PrecisionError, UsageError
from labkit.graph.model_file import load_model, with_weights_inside
from labkit.graph.precision.convert import fp32_nodes, halve

pytestmark = pytest.mark.oldest


def randn(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def test_it_agrees_exactly_with_onnx_runtimes_converter(graph_file):
    text = "g (float[4,8] x) => (float[4,8] y) { a = MatMul(x, w)  b = Tanh(a)  y = Add(b, x) }"
    path, feeds = graph_file(text, w=randn(8, 8)), {"x": randn(4, 8)}
    theirs = ir.from_proto(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    theirs.graph.sort()
    ours, kept = halved(path)
    assert kept == []
    assert [w.data_type for w in ours.graph.initializer] == [onnx.TensorProto.FLOAT16]
    assert np.array_equal(run(ours, feeds)["y"], run(ir.to_proto(theirs), feeds)["y"])
    assert 1e-5 < labkit.compare(run(ours, feeds), labkit.run_onnx(path, feeds)).nrmse < 1e-2


GRAPHS = {
    "an output that is also used": """(float[4,8] x) => (float[4,8] y, float[4,8] z) {
        y = Sigmoid(x)  z = Mul(y, y) }""",
    "constants of every spelling": """(float[4,8] x) => (float[4,8] y) {
        a = Constant<value_float = 0.3>()  b = Constant<value = float[1] {2.5}>()
        s = Shape(x)  c = ConstantOfShape(s)  y = Sum(x, a, b, c) }""",
    "integers": """(float[4,8] x) => (int64[4,1] i, float[4,1] y) {
        t = Neg(x)  i = ArgMax<axis = 1>(t)  f = Cast<to = 1>(i)  y = Sqrt(f) }""",
    "an input that must be fp32": """(float[4,8] x) => (float[4,16] y) {
        s = Constant<value = float[2] {1, 2}>()  y = Resize(x, , s) }""",
    "a subgraph": """(float[4,8] x) => (float[4,8] y) {
        t = Tanh(x)  c = Constant<value = bool {1}>()
        y = If<then_branch = a () => (float[4,8] p) { p = Add(t, x) },
               else_branch = b () => (float[4,8] q) { q = Neg(t) }>(c) }""",
    "a function": """(float[4,8] x) => (float[4,8] y) { y = local.Square(x) }
        <domain: "local", opset_import: ["" : 20]> Square (a) => (b) { b = Mul(a, a) }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs_stay_valid_and_close(graph_file, name):
    path, feeds = graph_file(f"g {GRAPHS[name]}"), {"x": randn(4, 8)}
    comparison = labkit.compare(run(halved(path)[0], feeds), labkit.run_onnx(path, feeds), "fp16")
    assert comparison and comparison.nrmse > 0


def test_coordinates_are_never_rounded(graph_file):
    path = graph_file(
        """g (float[1,1,4,2000] x, float[1,9,9,2] flow) => (float[1,1,9,9] y) {
            image = Relu(x)  grid = Tanh(flow)  y = GridSample(image, grid) }"""
    )
    feeds = {"x": randn(1, 1, 4, 2000), "flow": randn(1, 9, 9, 2)}
    proto, kept = halved(path)
    assert kept == ["make_grid", "make_y"]
    assert labkit.compare(run(proto, feeds), labkit.run_onnx(path, feeds)).nrmse < 1e-3


def test_a_constant_past_fp16_is_an_error_with_a_way_out(graph_file):
    path = graph_file(
        "g (float[8] x) => (float[8] y) { t = Tanh(x)  y = Mul(t, big) }", big=np.float32(-1e12)
    )
    with pytest.raises(PrecisionError, match=r"'big'.*1e\+12.*keep_fp32=\['make_y'\]"):
        halved(path)
    feeds = {"x": randn(8)}
    assert labkit.compare(
        run(halved(path, ["make_y"])[0], feeds), labkit.run_onnx(path, feeds), "fp16"
    )
    with pytest.raises(UsageError, match="typo"):
        halved(path, ["typo"])


def test_an_unguarded_epsilon_does_not_vanish(graph_file):
    text = "g (float[2] x) => (float[2] y) { d = Add(x, eps)  y = Div(x, d) }"
    model = load_model(graph_file(text, eps=np.float32(1e-12)))
    assert labkit.convert_to_fp16(model, guard=False) == []
    assert run(ir.to_proto(model), {"x": np.zeros(2, np.float32)})["y"].tolist() == [0, 0]


@pytest.mark.parametrize("eps", [1e-6, 1e-8, 1e-20])
@pytest.mark.parametrize(
    "nodes",
    [
        "d = Add(a, eps)  b = Log(d)",
        "d = Clip(a, eps)  r = Reciprocal(d)  s = Mul(r, two)  b = Mul(a, s)",
        "d = Max(eps, a)  r = Div(two, d)  b = Mul(r, a)",
        "d = Add(a, eps)  r = Pow(d, less)  b = Mul(r, a)",
        "s = ReduceSumSquare(a)  d = Add(s, eps)  b = Div(a, d)",
        "s = ReduceSumSquare(a)  d = Add(s, eps)  r = Sqrt(d)  b = Div(a, r)",
    ],
)
def test_an_epsilon_counts_on_silence_as_it_does_in_fp32(graph_file, nodes, eps):
    text = f"g (float[2] x) => (float[2] y) {{ a = Abs(x)  {nodes}  y = Add(b, x) }}"
    numbers = {"eps": eps, "two": 2, "less": -0.9}
    path = graph_file(text, **{name: np.float32(x) for name, x in numbers.items() if name in nodes})
    (proto, kept), feeds = halved(path), {"x": np.zeros(2, np.float32)}
    assert run(proto, feeds)["y"] == pytest.approx(labkit.run_onnx(path, feeds)["y"], rel=1e-3)
    assert not {"make_a", "make_y"} & set(kept)


def test_fp16_in_name_only_is_an_error(graph_file):
    with pytest.raises(PrecisionError, match="nothing in this graph can run in fp16.*make_y"):
        halved(graph_file("g (float[8] x, int64 a) => (float[8] y) { y = CumSum(x, a) }"))


def in_bf16(path, keep=()):
    model = load_model(path)
    halve(model, "bf16", keep)
    return ir.to_proto(model), fp32_nodes(model)


def test_bf16_is_coarser_than_fp16_and_holds_what_fp16_cannot(graph_file):
    text = "g (float[4,8] x) => (float[4,8] y) { a = Mul(x, w)  y = Add(a, a) }"
    feeds = {"x": randn(4, 8)}
    path = graph_file(text, w=randn(8))
    exact = labkit.run_onnx(path, feeds)
    coarse, fine = (labkit.compare(run(f(path)[0], feeds), exact).nrmse for f in (in_bf16, halved))
    assert 3 * fine < coarse < 1e-2

    path = graph_file(text, w=randn(8) * np.float32(1e20))
    proto, kept = in_bf16(path)
    onnx.checker.check_model(proto, full_check=True)
    assert kept == []
    assert labkit.compare(run(proto, feeds), labkit.run_onnx(path, feeds), "bf16")


def test_a_mask_of_the_lowest_float_stays_finite_in_bf16(graph_file):
    lowest = np.float32([np.finfo(np.float32).min, -np.inf])
    proto, _ = in_bf16(graph_file("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=lowest))
    y = run(proto, {"x": np.zeros(2, np.float32)})["y"]
    assert np.isfinite(y).tolist() == [True, False]


def test_a_convolution_gets_bf16_below_the_opset_that_allows_it(graph_file):
    text = "g (float[1,2,4,4] x) => (float[1,3,4,4] y) { c = Conv(x, w)  y = Tanh(c) }"
    proto, kept = in_bf16(graph_file(text, opset=17, w=randn(3, 2, 1, 1)), keep=["make_y"])
    assert kept == ["make_y"]
    assert [w.data_type for w in proto.graph.initializer] == [onnx.TensorProto.BFLOAT16]


def test_weights_move_inside_while_a_view_of_them_is_held(graph_file):
    text = "g (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }"
    model = load_model(graph_file(text, external=True, w=randn(64, 64)))
    view = model.graph.initializers["w"].const_value.numpy().T
    (stored,) = ir.to_proto(with_weights_inside(model)).graph.initializer
    assert stored.raw_data == view.T.tobytes() == randn(64, 64).tobytes()


def test_an_identity_takes_no_trip_through_fp32(graph_file):
    text = "g (float[4] x) => (float[4] y) { a = Tanh(x)  b = Identity(a)  y = Neg(b) }"
    model, _ = halved(graph_file(text))
    assert " ".join(node.op_type for node in model.graph.node) == "Cast Tanh Identity Neg Cast"
