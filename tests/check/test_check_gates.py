"""No gate is blind: a file that is wrong against its original fails, whatever the metric."""

import numpy as np
import pytest

from labkit.errors import UsageError

pytestmark = pytest.mark.tensorrt


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


@pytest.fixture
def against(check, graph_file):
    """Checks a graph in which the weights `changed` replace the original's."""

    def run(text, weights, changed, inputs, **options):
        original = graph_file(text, "original.onnx", **weights)
        return check(graph_file(text, **weights | changed), inputs, reference=original, **options)

    return run


def missed(result):
    assert result.status == "failed" and not result.bundle
    return [(row["output"], row["metric"]) for row in result.metrics if row["problem"]]


MASK = "g (float[2,3,8,8] x) => (float[2,1,8,8] y) { a = Conv(x, w)  y = Mul(a, k) }"


@pytest.mark.parametrize(
    ("metric", "factor"), [("kl", -1), ("top1", -1), ("top1", 10), ("cosine", -1), ("cosine", 1.2)]
)
def test_one_channel_is_seen(against, metric, factor):
    weights, changed = {"w": randn(1, 3, 1, 1), "k": np.float32(1)}, {"k": np.float32(factor)}
    result = against(MASK, weights, changed, {"x": randn(2, 3, 8, 8)}, metric=metric)
    assert missed(result) == [("y", metric)]
    row = result.metrics[-1]
    if factor > 0:  # Only the cap on the nRMSE sees a change of scale.
        assert row["value"] == pytest.approx(1)
    else:
        assert row["value"] > 0.1 if metric == "kl" else row["value"] <= 0


@pytest.mark.parametrize(
    ("x", "w", "y", "body", "predictions"),
    [
        ([64, 16], [16], [64], "a = MatMul(x, w)", 64),
        ([64, 16], [16, 1], [64, 1], "a = MatMul(x, w)", 64),
        ([16], [16, 5], [5], "a = MatMul(x, w)", 1),
        ([4, 16, 50], [5, 16], [4, 5, 50], "a = MatMul(w, x)", 200),
        ([4, 16, 50], [5, 16, 1], [4, 5, 50], "a = Conv(x, w)", 200),
        (
            [4, 16, 50],
            [5, 16, 1],
            [4, 50, 5],
            "c = Conv(x, w)  a = Transpose<perm=[0,2,1]>(c)",
            200,
        ),
        ([4, 9, 16], [16, 50], [4, 9, 50], "a = MatMul(x, w)", 36),
        ([2, 6, 7, 16], [16, 5], [2, 6, 7, 5], "a = MatMul(x, w)", 84),
        ([2, 16, 6, 7], [5, 16, 1, 1], [2, 5, 6, 7], "a = Conv(x, w)", 84),
    ],
    ids=["N", "N,1", "C", "N,C,T", "N,C,T by Conv", "transposed", "N,T,C", "N,H,W,C", "N,C,H,W"],
)
def test_top1_finds_the_classes(against, x, w, y, body, predictions):
    text = f"g (float{x} x) => (float{y} y) {{ {body}  y = Mul(a, k) }}"
    weights, changed = {"w": randn(*w), "k": np.float32(1)}, {"k": np.float32(-1)}
    result = against(text, weights, changed, {"x": randn(*x)}, metric="top1")
    assert missed(result) == [("y", "top1")]
    assert (result.metrics[-1]["predictions"], result.metrics[-1]["value"]) == (predictions, 0)


def test_an_ambiguous_shape_is_settled_by_naming_the_axis(check, graph_file):
    model = graph_file("g (float[4,5,50] x) => (float[4,5,50] y) { y = Neg(x) }")
    with pytest.raises(UsageError, match="y=top1@1.* y=top1@2"):
        check(model, {"x": randn(4, 5, 50)}, metric="top1")
    result = check(model, {"x": randn(4, 5, 50)}, metric="y=top1@1")
    assert result and result.metrics[-1]["predictions"] == 200


def same_class(got, want):
    return got.argmax(1) == want.argmax(1)


@pytest.mark.parametrize(
    ("first", "width", "metric"),
    [
        ("logits", 1, "top1"),
        ("logits", 4, "top1"),
        ("y", 4, "top1"),
        ("y", 1, "cosine"),
        ("y", 1, same_class),
    ],
)
def test_a_metric_does_not_excuse_a_regression_head(against, first, width, metric):
    text = f"""g (float[32,16] x) => (float[32,10] {first}, float[32,{width}] distance) {{
        {first} = MatMul(x, w)  distance = MatMul(x, v) }}"""
    weights = {"w": randn(16, 10), "v": randn(16, width)}
    changed, inputs = {"v": weights["v"] * 1.02}, {"x": randn(32, 16)}
    result = against(text, weights, changed, inputs, metric=metric, tolerance=0.99)
    assert missed(result) == [("distance", "nrmse")]
    assert f"of '{first}' is" in result.verdict


def test_ones_own_metric_excuses_only_up_to_the_cap(against):
    text, w = "g (float[32,16] x) => (float[32,10] y) { y = MatMul(x, w) }", randn(16, 10)
    options = {"inputs": {"x": randn(32, 16)}, "metric": same_class, "tolerance": 0.99}
    assert missed(against(text, {"w": w}, {"w": w * 2}, **options))
    assert against(text, {"w": w}, {"w": w * 1.1}, **options)


@pytest.mark.parametrize("no_object", [0, 91])
def test_boxes_where_most_queries_are_no_object(against, no_object):
    text = """g (float[1] x) => (float[1,100,92] logits, float[1,100,4] boxes) {
        logits = Add(x, l)  boxes = Add(x, b) }"""
    empty = randn(1, 100, 92) - 8
    empty[..., no_object] = 6
    two = empty.copy()
    two[0, 0, 1] = two[0, 1, 32] = 14
    weights = {"l": two, "b": np.random.default_rng(0).uniform(0.2, 0.6, (1, 100, 4)).astype("f")}
    result = against(text, weights, {"l": empty}, {"x": np.float32([1e-3])}, metric="boxes")
    assert missed(result) == [("boxes", "boxes")]
    assert (result.metrics[-1]["predictions"], result.metrics[-1]["value"]) == (2, 0)


@pytest.mark.parametrize("metric", [None, "cosine"])
def test_small_columns_beside_large_ones(against, metric):
    text = "g (float[1,100,6] x) => (float[1,100,6] y) { a = Sigmoid(x)  y = Mul(a, k) }"
    weights, changed = ({"k": np.float32([640] * 4 + [k, k])} for k in (1, 0))
    inputs = {"x": randn(1, 100, 6)}
    assert missed(against(text, weights, changed, inputs, precision="fp16", metric=metric))


def test_eight_bits_on_one_output_leave_the_others_limit(against):
    text = """g (float[4,16] x) => (float[4,16] side, float[4,16] y) {
        q = QuantizeLinear(x, s, z)  side = DequantizeLinear(q, s, z)  y = Mul(x, k) }"""
    weights = {"s": np.float32(0.05), "z": np.int8(0), "k": np.float32(1)}
    result = against(text, weights, {"k": np.float32(1.08)}, {"x": randn(4, 16)})
    assert missed(result) == [("y", "nrmse")]
    assert {row["output"]: row["limit"] for row in result.metrics} == {"side": 0.1, "y": 3e-3}


def test_a_classifier_passes_top1_and_the_verdict_quotes_it(check, graph_file):
    text = """g (float[2,32] x) => (float[2,10] logits, float[2,32] features) {
        features = Relu(x)  logits = MatMul(features, w) }"""
    given = [{"x": randn(2, 32, seed=seed)} for seed in range(20)]
    result = check(graph_file(text, w=randn(32, 10)), given, metric="top1", precision="fp16")
    assert result and "top1 of 'logits' is 100%" in result.verdict
