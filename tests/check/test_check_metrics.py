"""The metric as the gate, and the search that meets it in 16 and in 8 bits."""

import json
import shlex

import numpy as np
import pytest
from checking import found
from commands import labkit as command

import labkit
from labkit.base.metrics import cosine, top1
from labkit.base.records.bundle import read_manifest, read_test, write_manifest, write_test
from labkit.check.search.bisection import fewest, ranked
from labkit.errors import EngineRefusedError, PrecisionError, UsageError

pytestmark = pytest.mark.tensorrt
MLP = """g (float[32,64] x) => (float[32,16] y) {
    a = MatMul(x, w1)  b = Mul(a, loud)  c = MatMul(b, w2)  d = Tanh(c)  y = MatMul(d, w3) }"""


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def samples(count, start=1):
    return [{"x": randn(32, 64, seed=seed)} for seed in range(start, start + count)]


@pytest.fixture
def mlp(graph_file):
    """Its second product reads one channel that is far larger than the rest."""
    (loud := np.ones(64, np.float32))[3] = 300
    weights = {
        "w1": randn(64, 64) / 8,
        "w2": randn(64, 48) / 8 / loud[:, None],
        "w3": randn(48, 16),
    }
    return graph_file(MLP, opset=17, loud=loud, **weights)


def unseen(metric, graph, original):
    pairs = ([labkit.run_onnx(g, feed)["y"] for g in (graph, original)] for feed in samples(8, 100))
    return np.mean([metric(*pair) for pair in pairs])


@pytest.mark.parametrize("most", [1, 5, 36])
def test_the_search_finds_the_fewest(most):
    for least in range(most + 2):
        expected = least if least <= most else None
        assert fewest(least.__le__, 0, most, lambda: False) == expected
    assert fewest((2).__le__, 9, 36, lambda: False, least=1) == 2
    assert fewest((2).__le__, 0, 36, lambda: True) == 36
    assert list(ranked([("a",), ("bb",)], lambda x: len(x[0]), lambda: False)) == [("bb",), ("a",)]


def test_a_flipped_choice_passes_nrmse_and_fails_top1(check, graph_file):
    text = "g (float[8,500] x) => (float[8,500] y) { y = Add(x, change) }"
    x = randn(8, 500) - 100
    change, best = np.zeros_like(x), np.argsort(x[0])[-2:]
    original = graph_file(text, "original.onnx", change=change.copy())
    change[0, best] = x[0, best[::-1]] - x[0, best]
    damaged = graph_file(text, change=change)
    assert check(damaged, {"x": x}, reference=original)
    result = check(damaged, {"x": x}, reference=original, metric="top1")
    assert (result.status, found(result)) == ("failed", [("metric-missed", None)])
    assert result.metrics[-1]["value"] == 7 / 8 and not result.bundle
    assert "top1 of 'y' is 87.5%" in result.verdict


def test_a_quantised_file_is_held_to_its_original(check, mlp, tmp_path):
    labkit.quantize_onnx(mlp, file := tmp_path / "int8.onnx", "int8", samples(2))
    result = check(file, samples(3, 5), reference=mlp)
    assert result.status == "failed" and result.metrics[0]["value"] > 0.3
    assert f"the worst is {result.metrics[0]['worst_sample']}" in result.verdict


def test_a_reference_that_is_another_model_is_refused(check, mlp, graph_file):
    other = graph_file("g (float[32,64] z) => (float[32,64] v) { v = Relu(z) }", "other.onnx")
    with pytest.raises(UsageError, match=r"gives 'y' the shape \(32, 64\)"):
        check(mlp, samples(1), reference=other)


def test_an_overflow_in_one_sample_of_many_is_found_and_named(check, graph_file):
    model = graph_file("g (float[32,64] x) => (float[32,64] y) { s = Mul(x, x)  y = Sqrt(s) }")
    given = samples(20)
    given[13]["x"] *= 200
    result = check(model, iter(given), precision="fp16")
    assert (result.status, found(result)) == ("repaired", [("fp16-overflow", "make_s")])
    assert "sample 13" in result.findings[0].message and result.metrics[-1]["samples"] == 20


SHIFT = """g (float[32,64] x) => (float[32,64] y) <float far = {100}> {
    a = Neg(x)  high = Add(a, far)  b = Sub(high, far)  c = Neg(b)  d = Neg(c)  y = Neg(d) }"""


def test_the_metric_decides_whether_fp16_needs_a_repair(check, graph_file):
    model, given = graph_file(SHIFT), samples(6)
    assert check(model, given, precision="fp16").findings
    result = check(model, given, precision="fp16", metric="cosine", keep_samples=True)
    assert result and not result.kept_fp32
    manifest = read_manifest(result.bundle)
    assert manifest.metrics == result.metrics and len(manifest.samples) == 6


def test_a_loss_in_one_sample_of_many_is_repaired_at_the_harmful_nodes(check, graph_file):
    given = [{"x": feed["x"] * (1 if index == 4 else 30)} for index, feed in enumerate(samples(6))]
    result = check(graph_file(SHIFT), given, precision="fp16")
    if not result.findings and result.status == "passed":
        pytest.skip("this TensorRT keeps the sum in fp32")
    assert result.status == "repaired" and "sample 4" in result.findings[0].message
    assert set(result.kept_fp32) == {"make_high", "make_b"}
    assert result.metrics[0]["problem"] and not result.metrics[-1]["problem"]


def test_near_ties_are_allowed_for_in_every_sample(check, graph_file):
    text = "g (float[32,64] x) => (int64[32] y) { t = Tanh(x)  y = ArgMax<axis=1, keepdims=0>(t) }"
    result = check(graph_file(text), [{"x": f["x"] * 3} for f in samples(3)], precision="fp16")
    assert result and result.metrics[-1]["samples"] == 3


def test_few_samples_are_said_to_prove_little(check, mlp):
    assert "2 samples, with 64 predictions, prove little" in " ".join(
        check(mlp, samples(2), metric="top1", tolerance=0.97).not_checked
    )
    assert "little" not in " ".join(
        check(mlp, samples(9), metric="top1", tolerance=0.95).not_checked
    )


def test_int8_leaves_out_the_one_harmful_layer(check, mlp):
    result = check(mlp, samples(8), precision="int8", metric="cosine", smooth=False)
    assert result and result.applied == "int8 and fp16" and result.metrics[-1]["samples"] == 4
    assert [layer["nodes"] for layer in result.layers if layer["left_out"]] == [["make_c"]]
    assert result.quantized_share == pytest.approx((64 * 64 + 48 * 16) / (64 * 112 + 48 * 16))
    assert 0.99 < unseen(cosine, result.quantized, mlp) < 0.99999
    assert (
        "opset 19" in " ".join(result.notes)
        and "no, left out" in (result.folder / "report.html").read_text()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8"},
        {"precision": "fp8"},
        {"precision": "int8", "calibration": "weight-only"},
    ],
)
def test_every_layer_is_quantised_where_that_meets_the_target(check, mlp, options, this_board):
    result = check(mlp, samples(8), metric="top1", tolerance=0.7, **options)
    if "not seen to get" in " ".join(result.notes) and this_board.gpu:
        pytest.skip("this GPU lacks the type")
    assert result and result.quantized_share == 1 and unseen(top1, result.quantized, mlp) > 0.7
    assert read_manifest(result.bundle).precision == result.applied


def test_a_target_that_no_layer_meets_is_a_finding_and_ships_fp16(check, mlp):
    result = check(mlp, samples(4), precision="int8", metric="cosine", tolerance=0.999995)
    assert (result.status, found(result)) == ("repaired", [("metric-missed", None)])
    assert result.applied == "fp16" and not result.quantized


CONV = """g (float[n,16,8,8] x) => (float[n,16] y) {
    a = Conv(x, k)  b = Relu(a)  c = Conv(b, k)  d = Flatten(c)  y = MatMul(d, w) }"""


def test_only_what_this_tensorrt_gets_right_is_quantised(check, graph_file, tmp_path):
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("this TensorRT may have INT8 convolutions")
    model = graph_file(CONV, k=randn(16, 16, 3, 3) / 12, w=randn(256, 16))
    batch = {"x": randn(8, 16, 8, 8)}
    result = check(model, batch, precision="int8")
    assert [layer["nodes"] for layer in result.layers] == [["make_y"]]
    assert sum("not seen to get int8 Conv right" in note for note in result.notes) == 1
    assert result.metrics[-1]["worst_sample"] == "rows 4 to 7 of the inputs"
    result = check(model, batch, precision="int8", operators="Conv,MatMul")
    assert (result.status, result.quantized_share) == ("partial", 1) and "parses" in result.verdict
    labkit.quantize_onnx(model, file := tmp_path / "q.onnx", "int8", [batch], exclude=["make_y"])
    result = check(file, batch)
    assert [f.code for f in result.findings] == ["int8-convolution", "int8-convolution"]


def test_what_cannot_be_quantised_is_refused(check, mlp, tmp_path):
    with pytest.raises(UsageError, match="Pass `inputs`"):
        check(mlp, precision="int8")
    with pytest.raises(UsageError, match="need `precision=.int8"):
        check(mlp, samples(1), calibration="max")
    labkit.quantize_onnx(mlp, file := tmp_path / "q.onnx", "int8", samples(1))
    with pytest.raises(PrecisionError, match="quantised already"):
        check(file, samples(2), precision="int8")


@pytest.mark.slow
def test_the_command_takes_a_metric_of_ones_own_and_can_be_repeated(mlp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_metric.py").write_text("def peak(got, want): return abs(got - want).max()")
    labkit.quantize_onnx(mlp, "q.onnx", "int8", samples(1), method="weight-only")
    (tmp_path / "set").mkdir()
    for index, feed in enumerate(samples(3)):
        np.save(f"set/{index}.npy", feed["x"])
    call = "check q.onnx --inputs set --precision fp32"
    call += f" --metric y=own_metric:peak --tolerance 0.001 --reference {mlp.name}"
    code, output = command(*call.split(), "--out", "out")
    assert code == 1 and "own_metric:peak of 'y' is" in output
    stored = json.loads((tmp_path / "out/check.json").read_text())
    assert shlex.split(stored["command"])[4:] == call.split()
    assert command(*call.split(), "--out", "set/out")[0] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_quantised_bundle_is_timed_loads_and_is_held_to_its_metric(check, mlp, precision):
    result = check(
        mlp, samples(8), precision=precision, metric="top1", tolerance=0.7, keep_samples=True
    )
    if not result.quantized:
        pytest.skip("this GPU lacks the type")
    assert result.status == "passed" and result.metrics[-1]["name"].endswith("engine")
    assert f"{result.speedup_over_fp16:.2f}× as fast as in fp16" in result.verdict
    (feed,) = samples(1, 50)
    y = labkit.load(result.bundle).run(feed)["y"].cpu().numpy()
    assert 0.99 < cosine(y, labkit.run_onnx(mlp, feed)["y"]).mean() < 0.99999
    manifest = read_manifest(result.bundle)
    for name in manifest.samples:
        inputs, outputs, _ = read_test(result.bundle / name)
        write_test(result.bundle / name, inputs, {"y": -outputs["y"]}, {})
    (result.bundle / "manifest.json").unlink()
    write_manifest(result.bundle, manifest)
    with pytest.raises(EngineRefusedError, match="misses its metric"):
        labkit.load(result.bundle)


def test_a_stated_nrmse_holds_at_every_size_of_the_range(check, graph_file):
    """The example's differences are exact in fp16. Those of its repeats, made unequal, are not."""
    graph = graph_file("g (float[n,64] x) => (float[n,64] y) { y = Sub(x, c) }", c=np.float32(40))
    inputs = {"x": 40 + np.resize(np.float32([0.125, -0.125]), (1, 64))}
    options = {"precision": "fp16", "shapes": "n=1/1/16"}
    assert check(graph, inputs, **options).kept_fp32
    assert not check(graph, inputs, tolerance=0.1, **options).kept_fp32
