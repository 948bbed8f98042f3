"""A range is checked over the range: against the original, for overflow, and for its size."""

import numpy as np
import onnx
import pytest
import torch
from checking import found, noise
from hypothesis import given
from hypothesis import strategies as st

from labkit.base.records.bundle import read_manifest
from labkit.base.shapes import within
from labkit.check.problem.inputs import resized
from labkit.check.problem.sizes import sizes_to_try
from labkit.errors import UsageError

needs_tensorrt = pytest.mark.tensorrt
AXIS = st.lists(st.integers(1, 300), min_size=3, max_size=3).map(sorted)
PAIRS = "g (float[n] x) => (float[m,2] y) <int64[2] to = {-1, 2}> { y = Reshape(x, to) }"
ROWS = """g (float[8,4] x, int64[1] length) => (float[n,4] y) <int64[1] start = {0}>
    { rows = Slice(table, start, length, start)  y = MatMul(rows, x) }"""


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@given(st.lists(AXIS, min_size=1, max_size=4))
def test_the_sizes_are_distinct_lie_in_the_range_and_include_its_three_shapes(axes):
    three = tuple(zip(*axes, strict=True))
    shapes = [size.shapes["x"] for size in sizes_to_try({"x": three}, {})]
    assert all(within(shape, three) for shape in shapes)
    assert set(three) <= set(shapes) and len(set(shapes)) == len(shapes)


def test_only_round_sizes_are_promised_and_axes_of_one_name_stay_equal():
    ranges = {"x": ((64, 64), (128, 128), (256, 256))}
    sizes = {size.shapes["x"]: size.promised for size in sizes_to_try(ranges, {"x": "hw"})}
    assert sizes == {(n, n): n != 129 for n in (64, 128, 129, 192, 256)} | {(256, 64): False}
    assert all(len(set(s.shapes["x"])) == 1 for s in sizes_to_try(ranges, {"x": "nn"}))


def test_a_repeat_keeps_the_inputs_and_masks_and_adds_no_exact_tie():
    longer = resized(x := noise(2, 5), (2, 50))
    assert np.array_equal(longer[:, :5], x) and len(np.unique(longer)) == 100
    assert resized(np.float32([1, 0]), [4]).tolist() == [1, 0, 1, 0]


@needs_tensorrt
def test_a_model_may_need_even_sizes_but_not_at_an_end(check, graph_file):
    result = check(graph_file(PAIRS), shapes="x:2/4/8")
    assert result and any("does not run at x:5" in note for note in result.notes)
    result = check(graph_file(PAIRS), shapes="x:2/4/9")
    assert found(result) == [("fails-in-range", "make_y")] and result.status == "failed"
    assert "x:9" in result.findings[0].message and "Reshape" in result.findings[0].detail


@needs_tensorrt
def test_a_table_of_positions_that_the_range_outgrows_is_found(check, graph_file):
    model = graph_file(
        """g (float[n,4] x) => (float[n,4] y) <int64 zero = {0}, int64 one = {1}> {
            size = Shape(x)  count = Gather(size, zero)  places = Range(zero, count, one)
            rows = Gather(table, places)  y = Add(x, rows) }""",
        table=noise(16, 4),
    )
    assert check(model, shapes="x:1x4/4x4/16x4")
    assert found(check(model, shapes="x:1x4/4x4/17x4")) == [("fails-in-range", "make_rows")]


@needs_tensorrt
def test_without_a_reference_tensorrts_warning_is_the_finding(check, graph_file):
    model = graph_file(
        """g (float[n,4] x) => (float[8] y) <int64[1] to = {8}>
            { flat = Reshape(x, to)  dice = RandomUniformLike(flat)  y = Add(flat, dice) }"""
    )
    result = check(model, shapes="x:1x4/2x4/4x4")
    assert found(result) == [("fails-in-range", "make_flat")]
    assert "not self-consistent" in result.tensorrt_warnings[0]


@needs_tensorrt
def test_indices_into_an_input_that_was_cropped_are_no_finding(check, graph_file):
    model = graph_file("g (float[n,4] x, int64[e] at) => (float[e,4] y) { y = Gather(x, at) }")
    inputs = {"x": noise(8, 4), "at": np.int64([7, 6, 5, 0])}
    result = check(model, inputs, shapes="x:2x4/8x4/16x4,at:2/4/8", precision="fp16")
    assert result and "x:2x4,at:2" in str(result.notes)


@needs_tensorrt
@pytest.mark.parametrize(
    ("condition", "size"),
    [
        (lambda n: n < 20, 16),
        (lambda n: 40 < n < 44, 41),
        (lambda n: n == 50, 50),
        (lambda n: n % 2, 33),
    ],
    ids=["end", "window", "one size", "parity"],
)
def test_a_branch_on_a_size_is_found_wherever_it_lies(check, condition, size):
    model = Forward(lambda x: x * 2 if condition(x.shape[1]) else x + 1)
    result = check(model, torch.randn(1, 32), shapes="x:1x16/1x32/1x64")
    assert list(dict(found(result))) == ["export-mismatch"]
    assert f"at x:1x{size}:" in result.findings[0].message


@needs_tensorrt
def test_a_torch_model_that_fails_at_an_end_is_a_finding_and_two_sides_vary_apart(check):
    model = Forward(lambda x: torch.nn.functional.avg_pool2d(x, 4))
    result = check(model, torch.randn(1, 1, 8, 8), shapes="x:1x1x2x2/1x1x8x8/1x1x16x16")
    assert "The torch model does not run at x:1x1x2x2" in result.findings[0].message
    height, width = (
        onnx.load(result.folder / "exported.onnx").graph.input[0].type.tensor_type.shape.dim[2:]
    )
    assert height.dim_param != width.dim_param


@needs_tensorrt
def test_a_loss_of_precision_at_one_end_is_found_and_repaired(check, graph_file):
    model = graph_file(
        """g (float[n] x) => (float[n] y) { size = Abs(x)  total = ReduceSum(size)
            high = Add(x, total)  y = Sub(high, total) }"""
    )
    assert check(model, {"x": noise(4)}, precision="fp16")
    result = check(model, {"x": noise(4)}, precision="fp16", shapes="x:2/4/4096")
    assert result.status == "repaired" and "at x:4096" in result.findings[0].message
    assert {"make_high", "make_y"} <= set(result.kept_fp32)
    assert any(row["name"].endswith("largest shapes") for row in result.comparisons)


@needs_tensorrt
def test_a_repair_that_is_right_at_one_size_only_is_refused(check, graph_file, monkeypatch):
    from dataclasses import replace

    from labkit.graph.rules.registry import RULES

    def right_for_one_row(model):
        real(model)
        next(node for node in model.graph if node.op_type == "ReduceSum").op_type = "ReduceMax"

    real = RULES["uint8-inside"].repair
    monkeypatch.setitem(
        RULES, "uint8-inside", replace(RULES["uint8-inside"], repair=right_for_one_row)
    )
    model = graph_file(
        """g (uint8[n,4] x) => (float[4,1] y) <int64[1] axes = {1}>
            { turned = Transpose(x)  wide = Cast<to=1>(turned)  y = ReduceSum(wide, axes) }"""
    )
    assert check(model, shapes="x:1x4").status == "repaired"
    assert "differs from the original" in check(model, shapes="x:1x4/1x4/4x4").verdict


@pytest.mark.parametrize(
    "lines",
    [
        "q = Identity(x)",
        "size = Shape(x)  same = Div(size, ones)  q = Reshape(x, same)",
    ],
    ids=["plain", "computed sizes"],
)
def test_a_top_end_that_is_too_large_is_refused_before_any_work(check, graph_file, lines):
    model = graph_file(
        f"""g (float[n,8] x) => (float[n,8] y) <int64[2] ones = {{1, 1}}> {{ {lines}
            k = Transpose(q)  scores = MatMul(q, k)  p = Softmax(scores)  y = MatMul(p, x) }}"""
    )
    with pytest.raises(UsageError, match=r"at x:100000x8, the value 'scores' would take 37\.3 GiB"):
        check(model, shapes="x:1x8/4x8/100000x8")


@needs_tensorrt
def test_an_input_that_holds_sizes_takes_a_range_of_values(check, graph_file):
    model = graph_file(ROWS, table=noise(16, 8))
    inputs = {"x": noise(8, 4), "length": np.int64([5])}
    assert any('shapes="length:MIN/5/MAX"' in gap for gap in check(model, inputs).not_checked)
    for given_inputs in (inputs, None):
        result = check(model, given_inputs, shapes="length:1/5/16", precision="fp16")
        assert result and "length" not in str(result.not_checked)
        assert read_manifest(result.bundle).values == {"length": [[1], [5], [16]]}
        assert "length:16" in str(result.notes)
    with pytest.raises(UsageError, match=r"has the values \(5,\), which is outside"):
        check(model, inputs, shapes="length:6/7/8")


def test_values_that_make_too_large_a_tensor_are_refused(check, graph_file):
    model = graph_file("g (float[1,1] x, int64[2] size) => (float[a,b] y) { y = Expand(x, size) }")
    with pytest.raises(UsageError, match="at size:100000x100000, the value 'y'"):
        check(model, shapes="size:1x1/4x4/100000x100000")


@needs_tensorrt
def test_the_input_that_lacks_a_range_is_named(check, graph_file):
    model = graph_file("g (float[n] a, float[m] b) => (float[k] y) { y = Concat<axis=0>(a, b) }")
    result = check(model, {"a": noise(4), "b": noise(3)}, shapes="a:1/4/8")
    (gap,) = (gap for gap in result.not_checked if "Pass a range" in gap)
    assert 'shapes="b:MIN/3/MAX"' in gap and "'a'" not in gap


@needs_tensorrt
def test_one_empty_input_is_fine_unless_nothing_comes_out(check, graph_file):
    inputs = {"past": noise(0, 4), "x": noise(1, 4)}
    head = "g (float[n,4] past, float[1,4] x) => (float[k,4] y"
    model = graph_file(f"{head}, float[n,4] z) {{ y = Concat<axis=0>(past, x)  z = Neg(past) }}")
    result = check(model, inputs, precision="fp16", shapes="past:0x4/2x4/8x4")
    empty = [r for r in result.comparisons if r["name"] in ("engine", "16-bit rounding, CPU")]
    assert {row["output"] for row in empty} == {"y"}
    assert any("['z']" in gap for gap in result.not_checked)
    with pytest.raises(UsageError, match="'past' has the shape .0, 4. and holds no value"):
        check(graph_file(f"{head}) {{ y = Add(past, x) }}"), inputs)


@pytest.mark.gpu
def test_the_engine_is_compared_at_each_value_of_an_input_that_holds_sizes(check, graph_file):
    result = check(graph_file(ROWS, table=noise(16, 8)), shapes="length:1/5/16")
    assert result.status == "passed"
    assert "engine, largest shapes" in {row["name"] for row in result.comparisons}
    exec(result.usage, names := {})
    longer = names["model"].example() | {"length": np.int64([11])}
    assert names["model"].run(longer)["y"].shape == (11, 4)
