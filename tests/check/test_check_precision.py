"""What labkit check finds out about 16 bits on the CPU, and what it keeps in fp32."""

import numpy as np
import onnx
import pytest
from checking import assert_repaired, chain, found, noise, shipped

import labkit
from labkit.graph import activation_ranges
from labkit.graph.activation_ranges import trace_activations
from labkit.graph.analysis import flatten
from labkit.graph.model_file import load_model, save_model
from labkit.graph.onnx_runtime import run_onnx
from labkit.graph.precision.casts import in_fp32
from labkit.graph.precision.tf32 import with_operands_cut

needs_tensorrt = pytest.mark.tensorrt
RMS_NORM = """g ({0}[4,64] x) => ({0}[4,64] y) {{
    scaled = Mul(x, gain)
    squares = Mul(scaled, scaled)
    mean = ReduceMean(squares, last)
    root = Sqrt(mean)
    normal = Div(scaled, root)
    y = Tanh(normal)
}}"""
CUBE_ROOT = """g (float[4,64] x) => (float[4,64] y) {
    size = Abs(x)  square = Mul(size, size)  cube = Mul(square, size)  root = Pow(cube, third)
    y = Sub(root, x) }"""


def rms_norm(graph_file, kind="float", dtype=np.float32):
    return graph_file(RMS_NORM.format(kind), gain=dtype(2), last=np.int64([-1]))


@needs_tensorrt
def test_only_the_nodes_that_overflow_stay_fp32(check, graph_file):
    model, loud = graph_file(CUBE_ROOT, third=np.float32(1 / 3)), {"x": noise(4, 64, scale=400)}
    result = check(model, loud, precision="fp16")
    assert found(result) == [("fp16-overflow", "make_square")]
    assert result.kept_fp32 == ["make_square", "make_cube", "make_root"]
    assert_repaired(result, model, loud, "fp16")
    assert found(check(model, {"x": noise(4, 64)}, precision="fp16")) == []
    assert found(check(model, loud, precision="bf16")) == []


@needs_tensorrt
@pytest.mark.parametrize("scale", [1e-4, 1, 400])
def test_a_sum_of_squares_stays_fp32_unasked(check, graph_file, scale):
    result = check(rms_norm(graph_file), {"x": noise(4, 64, scale=scale)}, precision="fp16")
    assert found(result) == [] and result.kept_fp32 == ["make_squares", "make_mean", "make_root"]


@needs_tensorrt
def test_a_graph_written_in_fp16_is_widened_where_it_overflows(check, graph_file):
    loud = {"x": noise(4, 64, scale=400, dtype=np.float16)}
    result = check(model := rms_norm(graph_file, "float16", np.float16), loud)
    assert found(result) == [("fp16-overflow", "make_squares")]
    assert_repaired(result, model, loud, "fp16")


@needs_tensorrt
def test_an_overflow_on_purpose_in_an_fp16_graph_is_no_finding(check, graph_file):
    model = graph_file(
        """g (float16[2,8] x, float[2,8] mask) => (float16[2,8] y) {
            off = Sub(one, mask)
            bias = Mul(off, low)
            narrow = Cast<to=10>(bias)
            z = Add(x, narrow)
            y = Softmax(z)
        }""",
        one=np.float32(1),
        low=np.float32(-1e9),
    )
    assert found(check(model)) == []


@needs_tensorrt
@pytest.mark.parametrize(
    "low",
    [
        "low = Constant<value_float=-1e9>()",
        "size = Shape(x)\n low = ConstantOfShape<value=float[1] {-3.4e38}>(size)",
    ],
    ids=["constant", "filled"],
)
def test_a_mask_constant_is_no_finding_however_it_is_written(check, graph_file, low):
    model = graph_file(
        f"""g (float[2,8] x, float[2,8] off) => (float[2,8] y) {{
            {low}
            scores = Tanh(x)
            bias = Mul(off, low)
            z = Add(scores, bias)
            y = Softmax(z)
        }}"""
    )
    inputs = {"x": noise(2, 8), "off": np.eye(2, 8, dtype=np.float32)}
    result = check(model, inputs, precision="fp16")
    assert result and "make_bias" in result.kept_fp32 and "make_scores" not in result.kept_fp32
    labkit.compare(shipped(result, inputs)["y"], run_onnx(model, inputs)["y"], "fp16").require()


@needs_tensorrt
def test_an_overflow_inside_a_branch_is_found_by_its_effect(check, graph_file):
    model = graph_file(
        """g (float[8] x, bool c) => (float[8] y) {
            z = If(c) <then_branch = a () => (float[8] p) { s = Mul(x, x)\n p = Sqrt(s) },
                       else_branch = b () => (float[8] q) { q = Neg(x) }>
            y = Abs(z)
        }"""
    )
    inputs = {"x": noise(8, scale=900), "c": np.array(True)}
    result = check(model, inputs, precision="fp16")
    assert found(result) == [("precision-loss", "make_z")]
    assert_repaired(result, model, inputs, "fp16")


@needs_tensorrt
def test_a_cancellation_among_fifty_nodes_is_traced_and_its_sources_are_kept(check, graph_file):
    text, weights = chain(49, 31, "up = Add({x}, offset)\n {y} = Sub(up, offset)")
    model = graph_file(text, offset=np.float32(3000), **weights)
    result = check(model, precision="fp16")
    assert found(result) == [("precision-loss", "make_v31")]
    assert {"make_up", "make_v31"} <= set(result.kept_fp32) and len(result.kept_fp32) < 6
    assert result.status == "repaired"


@needs_tensorrt
def test_an_underflow_is_one_finding_however_far_it_travels(check, graph_file):
    model, faint = graph_file(CUBE_ROOT, third=np.float32(1 / 3)), {"x": noise(4, 64, scale=1e-4)}
    result = check(model, faint, precision="fp16")
    assert found(result) == [("precision-loss", "make_square")]
    assert_repaired(result, model, faint, "fp16")


@needs_tensorrt
@pytest.mark.parametrize(("size", "expected"), [(8, []), (1000, ["coordinates-rounded"])])
def test_coordinates_stay_fp32_and_are_a_finding_where_it_matters(
    check, graph_file, size, expected
):
    model = graph_file(
        f"""g (float[1,1,{size},{size}] x, float[1,9,9,2] flow) => (float[1,1,9,9] y) {{
            grid = Tanh(flow)
            sampled = GridSample(x, grid)
            y = Sigmoid(sampled)
        }}""",
        opset=18,
    )
    result = check(model, precision="fp16")
    assert [finding.code for finding in result.findings] == expected
    assert result.kept_fp32 == ["make_grid", "make_sampled"]


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", None)])
def test_rounding_on_the_cpu_is_real(graph_file, tmp_path, kind, dtype):
    model = load_model(
        graph_file(f"g ({kind}[2] x) => ({kind}[2] y) {{ s = Mul(x, x)\n y = Sqrt(s) }}")
    )
    flatten(model)
    x, results = np.float32([300, 1.5078125]), {}
    for rounding in (False, True):
        path = save_model(in_fp32(model, rounding=rounding), tmp_path / "wide.onnx")
        results[rounding] = trace_activations(path, {"x": x}).outputs["y"]
    np.testing.assert_allclose(results[False], x, rtol=1e-6)
    narrow = dtype or onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    with np.errstate(over="ignore"):
        expected = np.sqrt((x * x).astype(narrow).astype(np.float32)).astype(narrow)
    np.testing.assert_array_equal(results[True], expected.astype(np.float32))


def test_operands_are_cut_to_tf32_bit_for_bit(graph_file, tmp_path):
    text = "g (float[1000,1] x) => (float[1000,1] y) { y = MatMul(x, one) }"
    flatten(model := load_model(graph_file(text, one=np.float32([[1.5]]))))
    x = noise(1000, 1) * np.logspace(-8, 8, 1000, dtype=np.float32)[:, None]
    x[0] = 0
    cut = (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    path = save_model(with_operands_cut(model), tmp_path / "cut.onnx")
    np.testing.assert_array_equal(trace_activations(path, {"x": x}).outputs["y"], cut * 1.5)


def test_a_trace_in_steps_of_one_node_gives_what_one_session_does(
    graph_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(activation_ranges, "FIRST_STEP", 1)
    monkeypatch.setattr(activation_ranges, "LONGEST_STEP", 1)
    model = load_model(
        original := graph_file(
            """g (float[4,2] x, bool c) => (float[1,2] y, float[4,2] early, float[2] w) {
                early = Mul(x, w)
                rows = SplitToSequence(early)
                other = Neg(x)
                row = SequenceAt(rows, one)
                y = If(c) <then_branch = a () => (float[1,2] p) { p = Add(row, w) },
                           else_branch = b () => (float[1,2] q) { q = Neg(row) }>
            }""",
            w=np.float32([3, -50]),
            one=np.int64(1),
        )
    )
    flatten(model)
    path, inputs = (
        save_model(model, tmp_path / "flat.onnx"),
        {"x": noise(4, 2), "c": np.array(True)},
    )
    result, expected = trace_activations(path, inputs), run_onnx(original, inputs)
    np.testing.assert_equal(result.outputs, expected)
    assert result.seen["early"].peak == np.abs(expected["early"]).max()
    assert result.seen["other"].shape == (4, 2)


@pytest.mark.parametrize("before", range(13))
@pytest.mark.parametrize(
    "sizes",
    [
        "all = Shape(t)  sides = Slice(all, start, end)",
        "all = Shape(t)  h = Gather(all, two)  n = Abs(h)  v = Unsqueeze(n, first)"
        "  sides = Concat<axis=0>(v, v)",
    ],
    ids=["from a shape", "from a scalar"],
)
def test_a_weight_is_resized_to_computed_sizes_wherever_a_step_begins(graph_file, sizes, before):
    padding = " ".join(f"p{index} = Neg(x)" for index in range(before))
    path = graph_file(
        f"""g (float[1,1,n,n] x) => (float[1,1,n,n] y) <int64 two = {{2}}, int64[1] first = {{0}},
                int64[1] start = {{2}}, int64[1] end = {{4}}, int64[2] ones = {{1, 1}}> {{
            {padding}  t = Relu(x)  {sizes}
            to = Concat<axis=0>(ones, sides)  y = Resize<mode="cubic">(table, "", "", to) }}""",
        table=noise(1, 1, 3, 3),
    )
    inputs = {"x": noise(1, 1, 5, 5)}
    np.testing.assert_equal(trace_activations(path, inputs).outputs, run_onnx(path, inputs))


@needs_tensorrt
def test_a_late_error_does_not_bring_all_before_it_into_fp32(check, graph_file):
    growing = "a{0} = Mul(v{0}, three)  v{1} = Sin(a{0})"  # It doubles any error.
    exact = "a{0} = Neg(v{0})  v{1} = Neg(a{0})"
    lossy = "a{0} = Add(v{0}, offset)  v{1} = Sub(a{0}, offset)"
    steps = [growing] * 6 + [exact] * 8 + [lossy, exact]
    body = " ".join(step.format(i, i + 1) for i, step in enumerate(steps))
    text = f"g (float[4096] v0) => (float[4096] v16) {{ {body} }}"
    model = graph_file(text, three=np.float32(3), offset=np.float32(20))
    result = check(model, {"v0": noise(4096)}, precision="fp16")
    assert result.status == "repaired"
    assert {"make_a0", "make_a14"} <= set(result.kept_fp32)
    assert not {f"make_a{i}" for i in range(7, 14)} & set(result.kept_fp32)
