"""What labkit check finds by reading a graph and by asking TensorRT, and what it repairs."""

import csv
import dataclasses
from functools import partial

import numpy as np
import pytest
from checking import abort_on_softsign, assert_repaired, chain, found, no_room_for_softsign, noise

import labkit
from labkit.base.files import ROOT
from labkit.base.records.bundle import read_manifest
from labkit.check.problem.opening import open_model
from labkit.check.problem.workdir import Workdir
from labkit.check.search import refusals
from labkit.errors import UnavailableError
from labkit.graph.rules.quantized import uint8
from labkit.graph.rules.registry import RULES

pytestmark = pytest.mark.tensorrt

CASES = ROOT / "tests/cases/model"
ROWS = list(csv.DictReader((CASES / "expected.tsv").read_text().splitlines(), delimiter="\t"))
WARP = "g (float[1,2,8,8] x, float[1,6,6,2] grid) => (float[1,2,6,6] y)"
WARP_INPUTS = {"x": noise(1, 2, 8, 8), "grid": noise(1, 6, 6, 2)}


@pytest.fixture
def on_1_4():
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("other releases refuse other things")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['model']}-{row['precision']}")
def test_the_public_bug_reports(on_1_4, check, row):
    model = CASES / f"{row['model']}.onnx"
    result = check(model, model.with_suffix(".feeds.npz"), precision=row["precision"])
    assert int(not result) == int(row["exit"]), found(result)
    if row["model"] in ("resize_antialias", "scatter_nd_add", "topk_3841"):
        assert result.status == "repaired", result.verdict
    elif row["repaired"] != "optional":
        assert (result.repaired is not None) == (row["repaired"] == "yes"), result.verdict
    assert all(finding.node and finding.message and finding.fix for finding in result.findings)


@pytest.mark.slow
def test_every_refused_node_is_listed(on_1_4, check, graph_file):
    model = graph_file(
        """g (uint8[1,4,16,16] frame, float[1,5000] scores, float[1,2,4,4,4] v,
              float[1,3,3,3,3] grid)
           => (float[1,4,4,4] small, float[1,4000] best, float[1,3900] top, float[1,2,3,3,3] w2) {
            turned = Transpose<perm=[0,1,3,2]>(frame)
            image = Cast<to=1>(turned)
            half = Resize<antialias=1, mode="linear">(image, "", scales)
            bright = Relu(half)
            small = Resize<antialias=1, mode="linear">(bright, "", scales)
            best, i = TopK(scores, k4000)
            top, j = TopK(best, k3900)
            w1 = GridSample(v, grid)
            w2 = GridSample(w1, grid)
        }""",
        scales=np.float32([1, 1, 0.5, 0.5]),
        k4000=np.int64([4000]),
        k3900=np.int64([3900]),
    )
    result = check(model)
    assert found(result) == [
        ("uint8-inside", "make_turned"),
        ("resize-antialias", "make_half"),
        ("resize-antialias", "make_small"),
        ("topk-too-large", "make_best"),
        ("topk-too-large", "make_top"),
        ("grid-sample-5d", "make_w1"),
        ("grid-sample-5d", "make_w2"),
    ]
    assert result.status == "repaired", result.verdict


def test_refusals_that_are_no_known_trap_are_listed_too(check, graph_file):
    count = refusals.MOST_ROUNDS + 5
    body = "\n".join(f"d{i} = Det(x)\n s{i + 1} = Add(s{i}, d{i})" for i in range(count))
    model = graph_file(
        f"g (float[2,3,3] x, float[2] s0, int32[4] n) => (float[2] s{count}, int32[4] m) "
        f"{{ {body}\n m = BitwiseNot(n) }}"
    )
    expected = [("parser-refused", f"make_d{i}") for i in range(count)]
    assert found(check(model)) == [*expected, ("bit-operation", "make_m")]


@pytest.mark.slow
def test_traps_in_branches_and_functions_are_found(on_1_4, check, graph_file):
    model = graph_file(
        """g (float[1,5000] x, bool c, float[1,1,8,8] image)
           => (float[1,4000] y, float[1,1,4,4] z) {
            y = If(c) <then_branch = a () => (float[1,4000] p) { [first] p, i = TopK(x, k) },
                       else_branch = b () => (float[1,4000] q) { [second] q, j = TopK(x, k) }>
            z = local.shrink(image, scales)
        }
        <domain: "local", opset_import: ["" : 20]>
        shrink (a, s) => (b) { [inner] b = Resize<antialias=1, mode="linear">(a, "", s) }""",
        k=np.int64([4000]),
        scales=np.float32([1, 1, 0.5, 0.5]),
    )
    assert found(check(model)) == [
        ("topk-too-large", "first"),
        ("topk-too-large", "second"),
        ("resize-antialias", "inner"),
    ]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_misread_mode_is_repaired_in_a_function(on_1_4, check, graph_file, mode):
    model = graph_file(
        f"""{WARP} {{ y = local.warp(x, grid) }}
        <domain: "local", opset_import: ["" : 20]>
        warp (a, g) => (b) {{ [inner] b = GridSample<mode="{mode}", align_corners=1>(a, g) }}"""
    )
    result = check(model, WARP_INPUTS)
    assert found(result) == [("grid-sample-misread", "inner")]
    assert_repaired(result, model, WARP_INPUTS)
    assert labkit.find_misreadings(result.repaired) == []


def test_cubic_beside_a_newer_operator_has_no_repair(on_1_4, check, graph_file):
    model = graph_file(f'{WARP} {{ a = Gelu(x)\n y = GridSample<mode="cubic">(a, grid) }}')
    result = check(model, WARP_INPUTS)
    assert result.status == "hybrid" and result.outside == ["make_y"] and not result.repaired


@pytest.mark.slow
def test_several_repairs_go_into_one_file_with_dynamic_shapes(on_1_4, check, graph_file):
    model = graph_file(
        """g (uint8[n,4,4,4,2] x, float[n,3,3,3,3] grid, float[n,5,5,2] flat)
           => (float[n,6,5,5] y) {
            turned = Transpose<perm=[0,4,1,2,3]>(x)
            volume = Cast<to=1>(turned)
            warped = GridSample<padding_mode="border">(volume, grid)
            planes = Reshape(warped, shape)
            y = GridSample<mode="linear">(planes, flat)
        }""",
        shape=np.int64([-1, 6, 3, 3]),
    )
    inputs = {
        "x": (noise(2, 4, 4, 4, 2, scale=127) + 128).astype(np.uint8),
        "grid": noise(2, 3, 3, 3, 3),
        "flat": noise(2, 5, 5, 2),
    }
    result = check(model, inputs)
    codes = ["uint8-inside", "grid-sample-5d", "grid-sample-misread"]
    assert [finding.code for finding in result.findings] == codes
    assert_repaired(result, model, inputs)


def test_uint8_is_repaired_on_the_way_in_and_out(check, graph_file):
    model = graph_file(
        """g (uint8[1,4,4,3] x) => (uint8[1,4,4,3] y, bool[1,4,4,3] dark) {
            rgb = Gather<axis=3>(x, order)
            dark = Less(rgb, level)
            planes = Transpose<perm=[0,3,1,2]>(rgb)
            floats = Cast<to=1>(planes)
            dim = Mul(floats, gain)
            bytes = Cast<to=2>(dim)
            y = Transpose<perm=[0,2,3,1]>(bytes)
        }""",
        order=np.int64([2, 1, 0]),
        level=np.uint8(100),
        gain=np.float32(0.7),
    )
    inputs = {"x": (noise(1, 4, 4, 3, scale=127) + 128).astype(np.uint8)}
    result = check(model, inputs)
    assert {finding.code for finding in result.findings} == {"uint8-inside"}
    assert_repaired(result, model, inputs)


def test_uint8_arithmetic_is_not_repaired_though_these_inputs_would_match(check, graph_file):
    model = graph_file(
        "g (uint8[4] x) => (float[4] y) { twice = Add(x, x)\n y = Cast<to=1>(twice) }"
    )
    result = check(model, {"x": np.uint8([1, 2, 3, 4])})
    assert result.status == "hybrid" and "make_twice" in result.outside


def test_a_rewrite_that_builds_and_changes_the_result_is_no_repair(check, graph_file, monkeypatch):
    def careless(model):
        uint8.repair(model)
        next(node for node in model.graph if node.op_type == "Transpose").op_type = "Identity"

    monkeypatch.setitem(
        RULES, "uint8-inside", dataclasses.replace(uint8.UINT8_INSIDE, repair=careless)
    )
    text = "g (uint8[3,3] x) => (float[3,3] y) { t = Transpose(x)\n y = Cast<to=1>(t) }"
    result = check(graph_file(text))
    assert result.status == "failed" and "differs from the original" in result.verdict


def test_a_repair_that_nothing_can_verify_is_not_written(check, graph_file):
    model = graph_file(
        "g (float[1,4] x) => (float[1,4] y) "
        "{ n = Multinomial<sample_size=4>(x)\n r = Cast<to=1>(n)\n"
        "a = Mul(r, big)\n y = Add(a, x) }",
        big=np.float32(1e9),
    )
    result = check(model, precision="fp16")
    assert found(result) == [("parser-refused", "make_n")] and "make_a" in result.kept_fp32
    assert result.status == "failed" and not result.bundle and "random" in str(result.not_checked)


def test_an_if_on_a_size_is_a_finding_unless_the_user_fixes_that_size(check, graph_file):
    model = graph_file(
        """g (float[b,4,t] x) => (float[b,4] y) {
            size = Shape<start=2>(x)
            single = Equal(size, one)
            y = If(single) <then_branch = a () => (float[b,4] p) { p = Squeeze(x, two) },
                            else_branch = b () => (float[b,4,t] q) { q = Identity(x) }>
        }""",
        one=np.int64([1]),
        two=np.int64([2]),
    )
    inputs = {"x": noise(3, 4, 1)}
    assert found(check(model, inputs)) == [("if-rank-mismatch", "make_y")]
    assert found(check(model, inputs, shapes="x:1x4x1/3x4x1/8x4x1")) == []


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (
            "g (float[n,8] x) => (float[n,6] y) { y = Slice(x, start, end, axis) }",
            {"start": np.int64([2]), "end": np.int64([2**63 - 1]), "axis": np.int64([1])},
        ),
        (
            "g (float[4,4] x) => (float[4,4] y) { z = Where(keep, x, low)\n y = Softmax(z) }",
            {"keep": np.tri(4, dtype=bool), "low": np.float32(-np.inf)},
        ),
        (
            "g (float[4,4] x) => (float[4,4] y) { y = Where(keep, x, low) }",
            {"keep": np.tri(4, dtype=bool), "low": np.float32(-np.inf)},
        ),
        (
            "g (float[4] x) => (float[4] y) { z = Clip(x, zero, top)\n y = Sigmoid(z) }",
            {"zero": np.float32(0), "top": np.finfo(np.float32).max},
        ),
        (
            "g (float[2,4] x) => (float[2,4] y) { z = Where(keep, x, low)\n y = Softmax(z) }",
            {"keep": np.ones(4, bool), "low": np.finfo(np.float32).min},
        ),
        ("g (float[2,8] x) => (float[2,8] y) { z = Sqrt(x)\n y = Tanh(z) }", {}),
        ("g (float[64,1000] x) => (int64[64,1] y) { z = Tanh(x)\n y = ArgMax<axis=1>(z) }", {}),
        (
            "g (float[300,300] x) => (bool[300,300] y) { z = Tanh(x)\n y = Less(z, t) }",
            {"t": np.float32(0.3)},
        ),
        ("g (float[2,8] x, float[2] unused) => (float[2,8] y) { y = Relu(x) }", {}),
    ],
    ids=[
        "int64 max",
        "-inf mask",
        "-inf out",
        "clip",
        "full",
        "root",
        "argmax",
        "threshold",
        "unused",
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_healthy_model_gets_no_findings(check, graph_file, text, weights, precision, monkeypatch):
    result = check(graph_file(text, **weights), precision=precision)
    assert found(result) == [] and result.status in ("passed", "partial")
    assert any("proves less" in gap for gap in result.not_checked)
    monkeypatch.chdir(result.folder.parent)
    assert (result.bundle / "model.plan").is_file()
    if result.status == "passed":
        exec(result.usage, names := {})
        assert list(names["outputs"]) == read_manifest(result.bundle).outputs


def test_an_input_that_holds_sizes_is_built_for_its_values(check, graph_file):
    model = graph_file("g (float[12] x, int64[2] size) => (float[a,b] y) { y = Reshape(x, size) }")
    assert found(check(model, {"x": noise(12), "size": np.int64([3, 4])})) == []


def test_a_type_that_the_parser_changes_is_a_finding(check, graph_file):
    result = check(graph_file("g (double[4] x) => (double[4] y) { y = Neg(x) }"))
    assert result.status == "failed"
    assert {finding.code for finding in result.findings} <= {"misread", "parser-refused"}


def test_an_unknown_operator_is_named_and_what_follows_is_still_read(check, graph_file):
    model = graph_file(
        "g (float[4] x) => (float[4] y) { a = local.A(x)\n b = local.B(a)\n y = Mul(b, low) }",
        low=np.float32(-np.inf),
    )
    result = check(model)
    codes = {node: code for code, node in found(result)}
    assert codes.pop("make_y") == "infinite-constant"
    assert codes.keys() == {"make_a", "make_b"}
    assert set(codes.values()) <= {"unknown-operator", "tensorrt-crashed"}
    assert any("ONNX Runtime cannot run it" in gap for gap in result.not_checked)


def test_a_volume_at_an_opset_that_has_none_is_still_put_to_tensorrt(on_1_4, check, graph_file):
    model = graph_file(
        "g (float[n,2,4,4,4] x, float[n,3,3,3,3] grid) => (float[n,2,3,3,3] y) "
        "{ y = GridSample(x, grid) }",
        opset=16,
    )
    assert found(check(model)) == [("grid-sample-5d", "make_y")]


def test_a_build_that_only_lacks_a_gpu_is_no_finding(on_1_4, check, graph_file, this_board):
    if this_board.gpu:
        pytest.skip("there is a GPU")
    model = graph_file(
        "g (float[n,4] x) => (float[n,4] y) "
        "{ q = QuantizeLinear(x, scale, zero)\n y = DequantizeLinear(q, scale, zero) }",
        scale=np.float32(0.05),
        zero=np.int8(0),
    )
    result = check(model)
    assert found(result) == [] and "needs a GPU to build" in result.verdict
    assert read_manifest(result.bundle).inputs == {"x": [[1, 4]] * 3}


@pytest.mark.parametrize("k", [100, 4000])
@pytest.mark.slow
def test_a_large_graph_is_built_in_pieces_and_whole_if_one_is_refused(
    on_1_4, check, graph_file, monkeypatch, this_board, k
):
    monkeypatch.setattr(refusals, "MOST_AT_ONCE", 5)
    monkeypatch.setattr(refusals, "PIECE", 4)
    fault = """flat = Flatten({x})
        top, i = TopK(flat, k)
        most = ReduceMax<keepdims=0>(top)
        {y} = Add({x}, most)"""
    text, weights = chain(10, 5, fault)
    result = check(graph_file(text, k=np.int64([k]), **weights), precision="fp16")
    if k > 3840:
        assert found(result) == [("topk-too-large", "make_top")]
    elif this_board.lacks("gpu"):
        assert result and "build in pieces of 4" in result.verdict and result.usage
    else:
        assert result.status == "passed"


def test_a_large_graph_that_the_parser_refuses_is_not_said_to_build_in_pieces(
    graph_file, monkeypatch, one_worker
):
    monkeypatch.setattr(refusals, "MOST_AT_ONCE", 2)
    model = graph_file(
        "g (float[2,3,3] x) => (float[2] y) { a = Neg(x)\n b = Det(a)\n y = Abs(b) }"
    )
    tested = open_model(model, None, None, Workdir(one_worker))
    inquiry = refusals.Inquiry(tested.model, tested).run(whole=False)
    assert list(inquiry.findings) == [("parser-refused", "make_b")] and inquiry.unbuilt is None


def test_a_range_of_shapes_does_not_end_the_list_early(on_1_4, check, graph_file):
    model = graph_file(
        """g (float[n,1,8,8] x, float[n,6,6,2] grid) => (float[n,1,4,4] y, float[n,1,6,6] z) {
            y = Resize<antialias=1, mode="linear">(x, "", scales)
            z = GridSample<mode="linear">(x, grid)
        }""",
        scales=np.float32([1, 1, 0.5, 0.5]),
    )
    result = check(model, shapes="x:1x1x8x8/2x1x8x8/4x1x8x8,grid:1x6x6x2/2x6x6x2/4x6x6x2")
    assert found(result) == [("resize-antialias", "make_y"), ("grid-sample-misread", "make_z")]


def test_an_abort_is_a_finding_at_its_node(check, graph_file, monkeypatch):
    monkeypatch.setattr(refusals, "ask", abort_on_softsign)
    text, weights = chain(6, 3, "{y} = Softsign({x})")
    result = check(graph_file(text, **weights))
    assert found(result) == [("tensorrt-crashed", "make_v3")]
    assert "Aborted" in result.findings[0].message


def test_a_gpu_that_others_have_filled_is_no_fault_of_a_node(check, graph_file, monkeypatch):
    monkeypatch.setattr(refusals, "ask", no_room_for_softsign)
    text, weights = chain(6, 3, "{y} = Softsign({x})")
    monkeypatch.setattr("labkit.check.problem.workdir.share_in_use", partial(float, 0.97))
    with pytest.raises(UnavailableError, match=r"out of memory, and 97% of it is taken.*Free some"):
        check(graph_file(text, **weights))
    monkeypatch.setattr("labkit.check.problem.workdir.share_in_use", partial(float, 0.1))
    assert found(check(graph_file(text, **weights))) == [("build-failed", "make_v3")]


def test_nan_in_the_reference_is_traced_to_its_node(check, graph_file):
    model = graph_file("g (float[4] x) => (float[4] y) { a = Neg(x)\n b = Log(a)\n y = Relu(b) }")
    assert found(check(model, {"x": np.float32([1, -1, 2, 3])})) == [
        ("non-finite-output", "make_b")
    ]


def test_without_tensorrt_traps_are_read_and_nothing_is_repaired(
    graph_file, this_board, tmp_path, one_worker
):
    absent = dataclasses.replace(this_board.tensorrt, error="no TensorRT is installed")
    board = dataclasses.replace(this_board, tensorrt=absent)
    model = graph_file(
        "g (uint8[2,3] x) => (float[3,2] y) { t = Transpose(x)\n y = Cast<to=1>(t) }"
    )
    with labkit.ModelCheck(model, out=tmp_path / "out", board=board, worker=one_worker) as steps:
        result = steps.finish()
    assert found(result)[0] == ("uint8-inside", "make_t") and result.status == "failed"
    assert "unconfirmed" in result.not_checked[0]
