"""Branches and loops whose course is known, and lengths that a model predicts."""

import numpy as np
import onnx
import pytest
import torch
from checking import noise
from rewriting import assert_exact, assert_same, rewritten, run_as_written

import labkit
from labkit.base.records.bundle import ALARM, read_manifest
from labkit.base.records.engine import read_record
from labkit.engine.runtime.torch_graph import TorchGraph
from labkit.errors import RewriteError, UsageError
from labkit.graph.analysis import flatten
from labkit.graph.model_file import load_model, save_model
from labkit.graph.partition import alternate, between
from labkit.graph.straighten import straighten

NUMBERS = "<int64 zero = {0}, int64 one = {1}, int64 three = {3}, bool yes = {1}>"
BODY = """<body = b (int64 i, bool c, float[?,4] v) => (bool d, float[?,4] u, float[4] o) {{
    m = ReduceMean<axes=[0]>(v)  p = MatMul(m, w)  u = Concat<axis=0>(v, p)
    o = Gather(u, i)  {} }}>"""
COUNTING = "next = Add(i, one)  d = Less(next, three)"
BY_DATA = "s = ReduceSum<keepdims=0>(o)  k = Cast<to=7>(s)  d = Less(k, three)"


def straightened(path, profile=None):
    flatten(model := load_model(path))
    model.graph.meta["profiles"] = [profile or {}]
    straighten(model, list(model.graph))
    assert not {"If", "Loop"} & {node.op_type for node in model.graph}
    onnx.checker.check_model(file := save_model(model, path.with_name("out.onnx")), full_check=True)
    return file


def loop(graph_file, steering, going_on):
    text = f"""g (float[n,4] x) => (float[?,4] y, float[?,4] z) {NUMBERS} {{
        shape = Shape(x)  rows = Gather(shape, zero)
        y, z = Loop({steering}, x) {BODY.format(going_on)} }}"""
    return graph_file(text, opset=13, w=noise(4, 4))


@pytest.mark.parametrize(
    ("steering", "going_on"),
    [('three, ""', "d = Identity(c)"), ("rows, yes", "d = Identity(c)"), ('"", yes', COUNTING)],
)
def test_a_loop_of_a_known_count_is_unrolled(graph_file, steering, going_on):
    path, inputs = loop(graph_file, steering, going_on), {"x": noise(2, 4)}
    unrolled = straightened(path, {"x": [(2, 4)] * 3})
    assert_same(run_as_written(unrolled, inputs), run_as_written(path, inputs))


@pytest.mark.parametrize(
    ("steering", "going_on"), [("three, yes", BY_DATA), ("rows, yes", "d = Identity(c)")]
)
def test_one_that_the_data_or_a_range_decides_is_not(graph_file, steering, going_on):
    with pytest.raises(RewriteError):
        straightened(loop(graph_file, steering, going_on), {"x": [(1, 4), (2, 4), (3, 4)]})


@pytest.mark.parametrize("rows", [2, 3])
def test_branches_of_two_shapes_are_both_computed(graph_file, this_board, rows):
    text = """g (float[n,4] x) => (float[m,4] y) <int64[1] zero = {0}, int64[1] two = {2}> {
        rows = Shape<end=1>(x)  odd = Mod(rows, two)  even = Equal(odd, zero)
        y = If(even) <then_branch = a () => (float[n,4] p) { p = Relu(x) },
                      else_branch = b () => (float[k,4] q) { q = Concat<axis=0>(x, x) }> }"""
    assert_exact(path := graph_file(text), {"x": noise(rows, 4)})
    if rows == 3 and not this_board.lacks("tensorrt"):
        labkit.build_engine(rewritten(path), profiles={"x": ((1, 4), (2, 4), (9, 4))})


# Only the first branch fits an x of four columns.
SWITCH = """g (float[n,t] x, int64 mode) => (float[n,4] y) <int64 two = {2}> {
    first = Equal(mode, two)
    y = If(first) <then_branch = a () => (float[n,4] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[n,4] q) { q = MatMul(x, v) }> }"""


@pytest.mark.tensorrt
def test_a_setting_is_built_in_and_any_other_value_refused(check, graph_file, this_board):
    graph = graph_file(SWITCH, w=noise(4, 4), v=noise(8, 4))
    result = check(graph, shapes="x:1x4/2x4/8x4")
    assert result.status == "repaired" and "'mode' has to be 2" in str(result.notes)
    right, other = ({"x": noise(5, 4), "mode": np.array(mode)} for mode in (2, 3))
    for file in (result.repaired, result.bundle / "model.onnx"):
        assert_same(labkit.run_onnx(file, right), labkit.run_onnx(graph, right))
        assert np.isnan(labkit.run_onnx(file, other)["y"]).all()
    assert ALARM not in labkit.run_onnx(result.repaired, right)
    if this_board.gpu:
        loaded = labkit.load(result.bundle)
        with pytest.raises(UsageError, match="'mode' has to be 2"):
            loaded(**other)
        assert_same(loaded.run(right), labkit.run_onnx(graph, right), "tf32")


@pytest.mark.tensorrt
def test_an_input_that_differs_between_samples_is_no_setting(check, graph_file):
    graph = graph_file(SWITCH.replace("MatMul(x, v)", "Unique<axis=1>(x)"), w=noise(4, 4))
    result = check(graph, [{"x": noise(2, 4), "mode": np.array(mode)} for mode in (2, 3)])
    assert result.outside == ["make_y"] and "has to be" not in str(result.notes)


SPEECH = """g (float[1,8,6] x, float speed) => (float[1,8,?] y)
    <int64 zero = {0}, int64 one = {1}, int64 six = {6}> {
    h = Conv(x, w)  s = Sigmoid(h)  mean = ReduceMean<keepdims=0>(s)  slow = Div(mean, speed)
    up = Ceil(slow)  length = Cast<to=7>(up)  longer = Add(length, one)
    frames = Range(zero, longer, one)  owner = Mod(frames, six)
    spread = Gather<axis=2>(h, owner)  y = Conv(spread, w) }"""


@pytest.mark.tensorrt
def test_a_predicted_length_is_read_between_two_engines(check, graph_file, this_board):
    graph = graph_file(SPEECH, w=noise(8, 8, 1))
    near, far = ({"x": noise(1, 8, 6), "speed": np.array(speed, "f")} for speed in (0.02, 0.001))
    result = check(graph, near, precision="fp16")
    assert read_manifest(result.bundle).parts == ["part001.plan", "part002.plan"]
    assert result and not result.outside and "make_y" not in result.kept_fp32
    length = labkit.run_onnx(graph, near)["y"].shape[-1] - 1
    (profile,) = read_record(result.bundle / "part002.plan").options["profiles"]
    assert [end[0] for end in profile["length"]] == [-(-length // 4), length, 4 * length]

    # Past that range, the second engine's nodes run in torch.
    model = load_model(result.bundle / "model.onnx")
    part = alternate(model, ())[1][1].graph
    cut = ([value.name for value in side] for side in (part.inputs, part.outputs))
    values = dict(TorchGraph(model, torch.device("cpu")).values(far))
    second = TorchGraph(between(model, *cut), torch.device("cpu"))
    assert second.run(values)["y"].shape[-1] > 4 * length and not second.in_onnx_runtime
    if this_board.gpu:
        loaded = labkit.load(result.bundle)
        for inputs in (*[near] * 4, near | {"speed": np.array(0.011, "f")}, far):
            ours, its = loaded.run(inputs)["y"], labkit.run_onnx(graph, inputs)["y"]
            assert abs(ours.shape[-1] - its.shape[-1]) <= 1
            common = its.shape[-1] - 1
            labkit.compare(ours[..., :common], its[..., :common], "fp16").require()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_loop_that_grows_its_result_keeps_every_row(tmp_path):
    """As Mask R-CNN pastes its masks."""
    import torch

    @torch.jit.script_if_tracing
    def gathered(rows):
        result = torch.zeros(0, 4)
        for i in range(rows.size(0)):
            result = torch.cat((result, rows[i].sin()[None]))
        return result

    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x: gathered(x[x[:, 0] > 0])})
    x = torch.randn(9, 4, generator=torch.manual_seed(0))
    export = labkit.export_onnx(model().eval(), {"x": x}, tmp_path / "model.onnx", trace=True)
    (rows,) = labkit.run_onnx(export, {"x": x.abs()}).values()
    assert export.traced and np.allclose(rows, x.abs().sin(), atol=1e-6)
