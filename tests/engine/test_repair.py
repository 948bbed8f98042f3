"""build_engine(repair=True), and the general means that need no rule."""

import numpy as np
import onnx
import pytest
from checking import found, noise
from examples import EXAMPLES
from rewriting import assert_engine
from rounding import halved, run

import labkit
from labkit.base.records.engine import read_record
from labkit.errors import BuildError, ParseError

pytestmark = pytest.mark.tensorrt

NORM = """g (float[n,8] x) => (float[n,8] y, float[n,1] mean)
    { y, mean = LayerNormalization(x, gain) }"""
FOLD = """g (float[1,4,4] x) => (float[1,1,3,3] y)
    <int64[2] image = {3, 3}, int64[2] block = {2, 2}>
    { loud = Mul(x, x)  y = Col2Im(loud, image, block) }"""


@pytest.fixture(autouse=True)
def on_1_4():
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("other releases refuse other things")


def test_a_function_body_repairs_a_node_at_any_size_and_the_check_verifies_it(check, graph_file):
    path, sizes = graph_file(NORM, gain=noise(8)), {"x": [(1, 8), (2, 8), (9, 8)]}
    assert_engine(path, {"x": noise(5, 8)}, profiles=sizes)
    (repair,) = labkit.build_engine(path, profiles=sizes, repair=True).record.repairs
    assert repair.startswith("function body: spelled out the LayerNormalization 'make_y'")
    result = check(path, shapes=sizes)
    assert found(result) == [("parser-refused", "make_y")]
    assert [move["adds"] for move in result.moves] == [{"rewrites": ["function body"]}]


def test_what_a_rewrite_needs_in_fp32_stays_there(check, graph_file):
    result = check(graph_file(NORM, gain=noise(8)), {"x": noise(2, 8, scale=900)}, precision="fp16")
    assert result.status == "repaired" and any("make_y/" in name for name in result.kept_fp32)


def test_a_refused_node_on_weights_alone_is_folded(graph_file):
    path = graph_file(
        "g (float[2] x) => (float[2] y) { d = Det(w)  y = Mul(x, d) }", w=noise(2, 3, 3)
    )
    assert_engine(path, {"x": noise(2)})
    assert "constant folding" in labkit.build_engine(path, repair=True).record.repairs[0]


def test_an_old_graph_is_converted_for_a_rule_and_unnamed_nodes_are_no_obstacle(graph_file):
    path = graph_file(
        """g (float[3,8] x) => (float[3,1] y, float[3,1] mean)
            { z, mean = LayerNormalization(x, gain)  y = ReduceMax<axes=[1]>(z) }""",
        opset=17,
        gain=noise(8),
    )
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, path)
    assert_engine(path, {"x": noise(3, 8)})


def test_without_repair_the_error_says_whether_one_exists(graph_file):
    with pytest.raises(ParseError, match=r"(?s)'make_y' \(Col2Im\).*pass repair=True") as caught:
        labkit.build_engine(graph_file(FOLD))
    assert caught.value.node == "make_y" and "false" not in str(caught.value)
    path = graph_file("g (float[3,3] x) => (float y) { y = Det(x) }", opset=11)
    for repair in (False, True):
        with pytest.raises(BuildError, match="There is no repair: .*no exact rewrite of the Det"):
            labkit.build_engine(path, repair=repair)


def test_only_what_is_refused_is_rewritten_and_the_cache_tells_the_two_apart(graph_file):
    path = graph_file(NORM.replace(", float[n,1] mean", "").replace(", mean", ""), gain=noise(8))
    assert labkit.build_engine(path, profiles={"x": (2, 8)}, repair=True).record.repairs == []
    first, second = (labkit.build_engine(graph_file(FOLD), repair=True) for _ in range(2))
    assert second.cached and second.record.repairs == first.record.repairs != []
    with pytest.raises(ParseError):
        labkit.build_engine(graph_file(FOLD))


def test_keep_fp32_covers_what_takes_a_nodes_place(graph_file):
    inputs = {"x": np.ones((1, 4, 4), np.float32)}
    options = {"precision": "fp16", "repair": True, "sample": inputs}
    record = labkit.build_engine(graph_file(FOLD), keep_fp32=["make_y"], **options).record
    assert any(name.startswith("make_y/Add") for name in record.kept_fp32)
    assert record.options["keep_fp32"] == ["make_y"] and "make_loud" not in record.kept_fp32
    assert labkit.build_engine(graph_file(FOLD), **options).record.kept_fp32 == []


@pytest.mark.parametrize("code", ["roi-align", "fused-operator"])
def test_a_node_with_no_fp16_form_is_built_in_fp16_once_it_is_rewritten(graph_file, code):
    path = graph_file(EXAMPLES[code])
    assert labkit.build_engine(path, precision="fp16", repair=True).precision == "fp16"


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3)])
def test_a_recurrent_node_with_no_initial_state_builds_in_fp16(graph_file, op, gates, batch):
    text = f"""g (float[5,{batch},4] x) => (float[5,1,{batch},8] y)
        {{ h = Tanh(x)  y = {op}<hidden_size=8>(h, w, r) }}"""
    path = graph_file(text, w=noise(1, 8 * gates, 4), r=noise(1, 8 * gates, 8))
    inputs = {"x": noise(5, 2, 4)}
    halves, kept = halved(path)
    assert not kept and labkit.compare(run(halves, inputs), labkit.run_onnx(path, inputs), "fp16")
    labkit.build_engine(path, precision="fp16", profiles={"x": (5, 2, 4)})


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_node_in_fp32_builds_among_16_bit_ones(graph_file, op, gates):
    text = f"""g (float[5,2,4] x) => (float[5,1,2,8] y)
        {{ h = Tanh(x)  y = {op}<hidden_size=8>(h, w, r) }}"""
    path = graph_file(text, w=noise(1, 8 * gates, 4), r=noise(1, 8 * gates, 8))
    inputs = {"x": noise(5, 2, 4)}
    halves, _ = halved(path, ["make_y"])
    assert labkit.compare(run(halves, inputs), labkit.run_onnx(path, inputs), "fp16")
    engine = labkit.build_engine(path, precision="fp16", keep_fp32=["make_y"])
    assert "make_y" in read_record(engine.path).kept_fp32


def test_no_repair_is_promised_for_a_refusal_that_fp32_does_not_show(graph_file):
    text = "g (float[1,2,4,4] x) => (float[1,2,9,9] y) { y = ConvTranspose<strides=[2,2]>(x, w) }"
    with pytest.raises(BuildError, match="There is no repair"):
        labkit.build_engine(graph_file(text, opset=14, w=noise(2, 2, 3, 3)), precision="bf16")
