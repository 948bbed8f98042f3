import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from rounding import run

import labkit
from labkit import attach_contract
from labkit.engine.build import coarsest_precision
from labkit.engine.options import BuildOptions
from labkit.engine.repaired import converted
from labkit.engine.runtime.trial import try_engine
from labkit.errors import PrecisionError, UsageError
from labkit.graph.model_file import load_model

NET = """g (float[4,16,8,8] x) => (float[4,20] y) {
    a = Conv<pads=[1,1,1,1]>(x, k1, b1)  b = Relu(a)  c = Conv(b, k2)  d = Add(c, b)
    e = Flatten(d)  y = Gemm<transB=1, beta=3.0>(e, w, b2) }"""
MLP = """g (float[32,64] x) => (float[32,32] y) {
    a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }"""
both = pytest.mark.parametrize("precision", ["int8", "fp8"])


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


BATCHES = [{"x": randn(4, 16, 8, 8, seed=seed)} for seed in range(1, 5)]
FEED = {"x": randn(4, 16, 8, 8)}
WEIGHTS = {
    "k1": randn(16, 16, 3, 3) / 12,
    "b1": randn(16),
    "k2": randn(16, 16, 1, 1) / 4,
    "w": randn(20, 1024) / 32,
    "b2": randn(20),
}


@pytest.fixture
def net(graph_file):
    return graph_file(NET, **WEIGHTS)


def quantized(source, precision="int8", batches=BATCHES, **options):
    labkit.quantize_onnx(source, path := source.with_name("q.onnx"), precision, batches, **options)
    return path


def options(precision):
    return BuildOptions(precision)


@both
@pytest.mark.parametrize("external", [False, True])
def test_the_graph_is_valid_and_off_by_its_rounding(graph_file, precision, external, caplog):
    source = graph_file(NET, external=external, **WEIGHTS)
    path = quantized(source, precision, iter(BATCHES))
    onnx.checker.check_model(path, full_check=True)
    y = labkit.run_onnx(path, FEED)
    error = labkit.compare(y, labkit.run_onnx(source, FEED), precision).require()
    assert error.tolerance.nrmse / 30 < error.nrmse < error.tolerance.nrmse / 3
    assert labkit.compare(y, run(onnx.load(path), FEED)).nrmse < error.nrmse / 4
    assert coarsest_precision(load_model(path), options("fp32")) == precision
    assert [record.message for record in caplog.records if record.name == "root"] == []


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_the_pairs_have_the_form_that_tensorrt_fuses(net, precision, largest):
    graph = load_model(quantized(net, precision)).graph
    pairs = {n.inputs[0].name: n for n in graph if n.op_type == "QuantizeLinear"}
    assert set(pairs) == {"x", "b", "e", "k1", "k2", "w"}
    assert sum(node.op_type == "DequantizeLinear" for node in graph) == len(pairs)
    for name, node in pairs.items():
        scale, zero = (value.const_value.numpy() for value in node.inputs[1:])
        assert not zero.astype(np.float32).any()
        if name in WEIGHTS:
            peaks = np.abs(WEIGHTS[name]).reshape(len(scale), -1).max(axis=1)
            assert scale * largest == pytest.approx(peaks, rel=0.01)
    peak = max(np.abs(batch["x"]).max() for batch in BATCHES)
    assert pairs["x"].inputs[1].const_value.numpy() * largest == pytest.approx(peak, rel=0.01)


def resnet(graph_file):
    """ResNet-18's eight blocks, three of them with a convolution in the skip, 16 channels wide."""
    same, halved = "Conv<pads=[1,1,1,1]>", "Conv<pads=[1,1,1,1], strides=[2,2]>"
    lines = [f"a = {same}(x, stem)  b = Relu(a)  v0 = MaxPool<kernel_shape=[2,2]>(b)"]
    for i in range(8):
        down = i in (2, 4, 6)
        lines.append(f"c{i} = {halved if down else same}(v{i}, k)  r{i} = Relu(c{i})")
        lines.append(f"d{i} = {same}(r{i}, k)")
        if down:
            lines.append(f"s{i} = Conv<strides=[2,2]>(v{i}, one)")
        terms = [f"s{i}" if down else f"v{i}", f"d{i}"]
        lines.append(f"sum{i} = Add({', '.join(terms[::-1] if i > 3 else terms)})")
        lines.append(f"v{i + 1} = Relu(sum{i})")
    lines.append("p = GlobalAveragePool(v8)  f = Flatten(p)  y = Gemm(f, w)")
    weights = {"stem": randn(16, 3, 3, 3), "k": randn(16, 16, 3, 3) / 16, "w": randn(16, 32)}
    text = f"g (float[2,3,17,17] x) => (float[2,32] y) {{ {'  '.join(lines)} }}"
    return graph_file(text, one=randn(16, 16, 1, 1) / 4, **weights)


def rounded_inputs(node):
    """The names of the values that it reads through a pair."""
    makers = filter(None, (value.producer() for value in node.inputs))
    pairs = (maker for maker in makers if maker.op_type == "DequantizeLinear")
    return [pair.inputs[0].producer().inputs[0].name for pair in pairs]


@pytest.mark.parametrize(
    ("precision", "method"), [("int8", "max"), ("int8", "percentile"), ("fp8", "max")]
)
def test_a_resnets_eight_skips_and_its_poolings_are_quantised(graph_file, precision, method):
    source, feed = resnet(graph_file), {"x": randn(2, 3, 17, 17)}
    path = quantized(source, precision, [feed], method=method)
    onnx.checker.check_model(path, full_check=True)
    graph = load_model(path).graph
    skips = [rounded_inputs(node) for node in graph if node.op_type == "Add"]
    assert skips == [[name] for name in ("v0", "v1", "s2", "v3", "s4", "v5", "s6", "v7")]
    pools = [rounded_inputs(node) for node in graph if node.op_type.endswith("Pool")]
    assert pools == ([["b"], ["v8"]] if precision == "int8" else [[], []])
    scales = {n.inputs[0].name: n.inputs[1].const_value.numpy() for n in graph if "Qu" in n.op_type}
    assert "x" not in scales and scales.get("b", scales["v0"]) == scales["v0"]
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node("make_v1").successors()) == 1
    labkit.compare(labkit.run_onnx(path, feed), labkit.run_onnx(source, feed), precision).require()


def test_a_skip_stays_a_float_where_its_convolution_does(graph_file):
    path = quantized(resnet(graph_file), batches=[{"x": randn(2, 3, 17, 17)}], exclude=["make_d7"])
    graph = load_model(path).graph
    assert rounded_inputs(graph.node("make_sum7")) == rounded_inputs(graph.node("make_p")) == []


@pytest.mark.parametrize(
    ("product", "x", "w", "fast_in"),
    [
        ("Conv", (1, 16, 8, 8), (16, 16, 5, 5), {"int8", "fp8"}),
        ("Conv", (1, 16, 8, 8), (16, 16, 7, 7), {"int8"}),
        ("Conv", (1, 3, 8, 8), (64, 3, 3, 3), set()),
        ("Conv<group=32>", (1, 32, 8, 8), (32, 1, 3, 3), set()),
        ("ConvTranspose", (1, 32, 8, 8), (32, 2, 2, 2), set()),
        ("MatMul", (2, 4, 16), (16, 16), {"int8", "fp8"}),
        ("MatMul", (32, 15), (15, 64), set()),
        ("Gemm<transB=1>", (32, 64), (10, 64), set()),
    ],
)
@both
def test_only_layers_with_a_fast_kernel_are_quantised(
    graph_file, product, x, w, fast_in, precision
):
    text = f"g (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {product}(x, w) }}"
    source, batches = graph_file(text, w=randn(*w)), [{"x": randn(*x)}]
    if precision in fast_in:
        path = quantized(source, precision, batches)
        assert rounded_inputs(load_model(path).graph.node("make_y")) == ["x", "w"]
        return
    with pytest.raises(PrecisionError, match="no fast 8-bit kernel"):
        quantized(source, precision, batches)
    assert quantized(source, precision, [], method="weight-only").exists()


def test_a_relu_before_an_fp8_pair_is_run(graph_file):
    source = graph_file(MLP, w1=randn(64, 128), w2=randn(128, 32))
    feed = {"x": randn(32, 64)}
    y = labkit.run_onnx(quantized(source, "fp8", [feed]), feed)
    assert labkit.compare(y, labkit.run_onnx(source, feed)).nrmse < 0.08


def test_excluded_nodes_keep_their_weights_and_the_contract_survives(graph_file, tmp_path):
    contract = labkit.InputContract("x", "NCHW", "float32", (4, 3, 8, 8), "RGB")
    net = graph_file(NET.replace("4,16,8,8", "4,3,8,8"), **WEIGHTS | {"k1": randn(16, 3, 3, 3)})
    source = attach_contract(net, tmp_path / "with.onnx", contract)
    batches = [{"x": randn(4, 3, 8, 8)}]
    done = labkit.quantize_onnx(source, tmp_path / "q.onnx", "int8", batches, exclude=["make_y"])
    assert done == ["make_c"]  # The first convolution is too narrow.
    model = load_model(tmp_path / "q.onnx")
    assert [value.name for value in model.graph.node("make_y").inputs] == ["e", "w", "b2"]
    assert labkit.InputContract.of_model(model, "x") == contract


@pytest.mark.parametrize(("opset", "expected"), [(17, "FLOAT"), (20, "FLOAT16"), (23, "FLOAT16")])
@pytest.mark.oldest
def test_fp16_puts_no_cast_between_a_pair_and_its_product(graph_file, opset, expected):
    source = graph_file(NET, opset=opset, **WEIGHTS)
    model = load_model(quantized(source))
    model = converted(model, options("fp16"))
    # A matrix product keeps fp32 scales, since TensorRT-RTX would overflow its sums in fp16.
    for name, dtype in {"make_a": expected, "make_c": expected, "make_y": "FLOAT"}.items():
        operands = model.graph.node(name).inputs[:2]
        assert [v.producer().op_type for v in operands] == ["DequantizeLinear"] * 2
        assert {v.dtype.name for v in operands} == {dtype}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert coarsest_precision(model, options("fp16")) == "int8"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "int4"}, PrecisionError, "Choose from: int8, fp8"),
        ({"batches": []}, UsageError, "no batches"),
        ({"batches": FEED}, UsageError, "a list of batches"),
        ({"batches": [FEED, {"z": 1}]}, UsageError, r"batch 1 must be a dict of \['x'\]"),
        ({"batches": [{"x": FEED["x"] * np.nan}]}, UsageError, "NaN or inf"),
        ({"batches": [{"x": randn(2, 2)}]}, UsageError, "cannot calibrate"),
        ({"exclude": ["nobody"]}, UsageError, "nobody"),
        ({"exclude": "make_a"}, UsageError, "a list of node names"),
        ({"exclude": ["make_a", "make_c", "make_y"]}, PrecisionError, "nothing to quantise"),
    ],
)
def test_a_bad_call_is_explained_and_writes_nothing(net, arguments, error, message):
    with pytest.raises(error, match=message):
        quantized(net, **arguments)
    assert list(net.parent.iterdir()) == [net]


def test_unfit_graphs_are_refused(net, graph_file, tmp_path):
    with pytest.raises(UsageError, match="overwrite"):
        labkit.quantize_onnx(net, net, "int8", BATCHES)
    with pytest.raises(PrecisionError, match="quantised already"):
        labkit.quantize_onnx(quantized(net), tmp_path / "twice.onnx", "int8", BATCHES)
    with pytest.raises(PrecisionError, match="quantise the fp32 graph"):
        quantized(graph_file("g (float16[2,2] x) => (float16[2,2] y) { y = MatMul(x, x) }"))


def test_calibration_that_overflows_inside_the_graph_is_refused(graph_file):
    source = graph_file("g (float[16,16] x) => (float[16,16] y) { e = Exp(x)  y = MatMul(e, x) }")
    with pytest.raises(UsageError, match="'e' has no finite range"):
        quantized(source, batches=[{"x": np.full((16, 16), 200, np.float32)}])


@both
@pytest.mark.parametrize("method", ["max", "weight-only"])
@pytest.mark.parametrize("product", ["MatMul(b, w2)", "Gemm(b, w2)"])
def test_fp16_stores_a_products_codes_by_rows(graph_file, precision, method, product):
    source = graph_file(MLP.replace("MatMul(b, w2)", product), w1=randn(64, 128), w2=randn(128, 32))
    feed = {"x": randn(32, 64)}
    model = load_model(path := quantized(source, precision, [feed], method=method))
    model = converted(model, options("fp16"))
    for name, shape in {"make_a": (128, 64), "make_y": (32, 128)}.items():
        turned = model.graph.node(name).inputs[1].producer()
        codes = turned.inputs[0].producer().inputs[0].const_value
        assert (turned.op_type, codes.shape.numpy(), codes.dtype.bitwidth) == (
            "Transpose",
            shape,
            8,
        )
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    rounding = labkit.compare(y := labkit.run_onnx(path, feed), labkit.run_onnx(source, feed)).nrmse
    assert labkit.compare(run(proto, feed), y).nrmse < rounding / 2


def error_of(source, feeds, **options):
    path = quantized(source, batches=iter(feeds[1:]), **options)
    return labkit.compare(labkit.run_onnx(path, feeds[0]), labkit.run_onnx(source, feeds[0])).nrmse


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB=1>(x, v)"])
def test_smoothing_takes_an_outlier_channel_into_the_weights(graph_file, product):
    (loud := np.ones(64, np.float32))[5] = 200
    w = randn(64, 32) / loud[:, None]
    text = f"g (float[32,64] x) => (float[32,32] y) {{ y = {product} }}"
    source = graph_file(text, **({"w": w} if "w" in product else {"v": w.T.copy()}))
    feeds = [{"x": randn(32, 64, seed=seed) * loud} for seed in range(9)]
    assert error_of(source, feeds) > 0.5 and error_of(source, feeds, smooth=True) < 0.1


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_a_histogram_passes_over_one_wild_value(graph_file, method, capsys):
    source = graph_file(
        "g (float[512,64] x) => (float[512,16] y) { y = MatMul(x, w) }", w=randn(64, 16)
    )
    feeds = [{"x": randn(512, 64, seed=seed)} for seed in range(5)]
    feeds[-1]["x"][0, 0] = 100
    assert error_of(source, feeds) > 0.2 and error_of(source, feeds, method=method) < 0.05
    assert capsys.readouterr().out == ""


def test_weight_only_needs_no_batches_and_stores_a_byte_a_weight(graph_file):
    source = graph_file(MLP, w1=randn(64, 128), w2=randn(128, 32))
    assert 0.002 < error_of(source, [{"x": randn(32, 64)}], method="weight-only") < 0.02
    assert source.with_name("q.onnx").stat().st_size < 0.3 * source.stat().st_size


@pytest.mark.parametrize(("precision", "opset"), [("int8", 11), ("fp8", 17)])
def test_an_old_opset_is_raised(graph_file, precision, opset):
    source = graph_file(NET, opset=opset, **WEIGHTS)
    onnx.checker.check_model(path := quantized(source, precision), full_check=True)
    labkit.compare(labkit.run_onnx(path, FEED), labkit.run_onnx(source, FEED), precision).require()


@both
@pytest.mark.parametrize(("group", "bias"), [(1, ""), (4, ", b")])
def test_a_corrected_bias_takes_out_the_mean_error_of_the_weights(
    graph_file, precision, group, bias
):
    text = f"g (float[2,64,9,9] x) => (float[2,96,7,7] y) {{ y = Conv<group={group}>(x, k{bias}) }}"
    weights = {"k": randn(96, 64 // group, 3, 3)} | ({"b": randn(96)} if bias else {})
    source = graph_file(text, **weights)
    # Both types hold these inputs exactly, so all the error is the weights'.
    feed = {"x": np.ones((2, 64, 9, 9), np.float32) * np.float32([1, 0, 0, 1] * 16)[:, None, None]}

    def error(**options):
        rounded = labkit.run_onnx(quantized(source, precision, [feed], **options), feed)
        return labkit.compare(rounded, labkit.run_onnx(source, feed)).nrmse

    assert error(correct_bias=True) < 1e-5 < 1e-3 < error()


@pytest.mark.gpu
@both
@pytest.mark.parametrize("rest", ["fp32", "fp16"])
def test_an_engine_computes_quantised_products(graph_file, tmp_path, precision, rest):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    feed = {"x": randn(32, 64)}
    source = graph_file(MLP, w1=randn(64, 128), w2=randn(128, 32))
    path = quantized(source, precision, [feed])
    trial = try_engine(path, tmp_path / "q.plan", feed, precision=rest)
    assert trial.error is None
    assert trial.engine.precision == precision
    simulated, exact = labkit.run_onnx(path, feed), labkit.run_onnx(source, feed)
    rounding = labkit.compare(simulated, exact).nrmse
    assert labkit.compare(trial.outputs, simulated).nrmse < rounding / 2
