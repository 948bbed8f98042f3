"""What a check says besides its findings, and that it says it plainly."""

import html
import re
import shlex
import sys

import numpy as np
import pytest
from checking import found, noise

import labkit
from labkit.check.problem.reference import Reference, Sample, allowing_for_ties
from labkit.check.problem.workdir import Workdir
from labkit.errors import UsageError
from labkit.graph.analysis import flatten
from labkit.graph.rules.rule import Failure

needs_tensorrt = pytest.mark.tensorrt
BEST_ROWS = """g (float[400,16] x) => (float[300,16] y) <int64[1] k = {300}> {
    rows = MatMul(x, w)  scores = MatMul(rows, v)  top, order = TopK(scores, k)
    y = Gather(rows, order) }"""
NORM = """g ({0}[4,64] x) => ({0}[4,64] y) <int64[1] last = {{-1}}> {{
    mean = ReduceMean(x, last)  off = Sub(x, mean)  squares = Pow(off, two)
    var = ReduceMean(squares, last)  safe = Add(var, tiny)  root = Sqrt(safe)
    y = Div(off, root) }}"""


def norm(graph_file, kind, dtype):
    return graph_file(NORM.format(kind), two=dtype(2), tiny=dtype(1e-4))


@needs_tensorrt
def test_the_share_in_fp32_counts_multiplications_not_nodes(check, graph_file):
    model = graph_file(
        """g (float[8,100] x) => (float[8,100] y)
            { a = MatMul(x, w)  b = MatMul(a, loud)  y = MatMul(b, quiet) }""",
        w=noise(100, 100),
        loud=noise(100, 50, scale=3e4),
        quiet=noise(50, 100, scale=1e-3),
    )
    result = check(model, {"x": noise(8, 100)}, precision="fp16")
    assert result.kept_fp32 == ["make_b", "make_y"] and result.fp32_share == 0.5
    assert result.verdict.endswith("50% of the arithmetic stays in fp32.")
    assert result.changes == ["Kept in fp32: 'make_b', 'make_y'.", "The rest is in fp16."]


@needs_tensorrt
def test_the_largest_fp16_value_is_set_beside_the_limit(check, graph_file):
    model = graph_file("g (float[n] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    options = {"inputs": {"x": np.full(4, 1024, np.float32)}, "shapes": "x:1/4/48"}
    result = check(model, precision="fp16", **options)
    assert result.fp16_peak == 49152
    assert check(model, precision="bf16", **options).fp16_peak is None


@needs_tensorrt
def test_tensorrts_warning_of_a_layer_norm_is_passed_on(check, graph_file):
    result = check(norm(graph_file, "float16", np.float16))
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("other releases warn of other things")
    assert result and "Detected layernorm nodes in FP16." in result.tensorrt_warnings


@needs_tensorrt
@pytest.mark.parametrize("asked", ["fp32", "bf16"])
@pytest.mark.parametrize("scale", [1, 900])
def test_a_precision_that_was_not_applied_is_not_named(check, graph_file, asked, scale):
    inputs = {"x": noise(4, 64, scale=scale, dtype=np.float16)}
    result = check(norm(graph_file, "float16", np.float16), inputs, precision=asked)
    assert bool(result) == (scale == 1) and result.applied == "fp16"
    assert re.search("(found|problem) in fp16", result.verdict)
    assert "bf16" not in str([result.verdict, result.findings, result.usage, result.changes])
    assert ("bf16 was not applied" in str(result.notes)) == (asked == "bf16")


@needs_tensorrt
def test_a_graph_with_no_float_work_is_not_said_to_be_in_fp16(check, graph_file):
    result = check(graph_file("g (int32[4] x) => (int32[4] y) { y = Neg(x) }"), precision="fp16")
    assert "fp16" not in result.verdict + result.usage and "fp16 was not applied" in str(
        result.notes
    )


@needs_tensorrt
def test_near_ties_that_swap_rows_are_no_finding(check, graph_file):
    result = check(graph_file(BEST_ROWS, w=noise(16, 16), v=noise(16)), precision="bf16")
    assert result and result.kept_fp32 == ["make_top"]
    assert any("choices of the TopK 'make_top'" in note for note in result.notes)


@pytest.mark.parametrize(("pick", "excused"), [(1, True), (2, False), (3, False), (9, False)])
def test_only_a_near_tie_is_followed(graph_file, one_worker, pick, excused):
    text = (
        """g (float[4] x, float[10] v) => (float[1] y) { best = ArgMax(x)  y = Gather(v, best) }"""
    )
    flatten(model := labkit.load_model(graph_file(text)))
    feeds = {"x": np.float32([2, 1.999, 1, -1e9]), "v": np.arange(1, 11, dtype=np.float32)}
    sample = Sample(feeds, Reference.of(model, feeds, workdir := Workdir(one_worker)))

    def held(y):
        outputs = {"best": np.int64([pick]), "y": np.float32([y])}
        return allowing_for_ties(
            lambda right: right.judge(outputs, "fp16"),
            sample,
            model,
            model,
            lambda _: outputs,
            workdir,
        )

    assert bool(held(pick + 1)) == excused
    assert not held(pick + 1.5)


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("false", None),
        (
            "Assertion failed: ok(z): A zero point is not supported. Set kDLA.",
            "A zero point is not supported",
        ),
        (
            "IBuilder::build: Error Code 1: Myelin (Could not infer: 238: deconv: b-(bf16[1,8]so[]",
            None,
        ),
        ("Assertion failed: (a->type() != kINT32 || b)", None),
        ("It has one output at most!\nat file.cpp:12", "It has one output at most"),
    ],
)
def test_a_librarys_cause_is_quoted_only_if_it_is_plain(said, cause):
    expected = f"It fails: {cause}." if cause else "It fails."
    assert Failure("parser", None, said).sentence("It fails") == expected


@needs_tensorrt
def test_a_table_of_bytes_is_not_blamed_for_another_nodes_fault(check, graph_file):
    model = graph_file(
        """g (int64[2] ids) => (float y) <uint8 middle = {128}, float scale = {0.1}>
            { codes = Gather(table, ids)  rows = DequantizeLinear(codes, scale, middle)
              y = Det(rows) }""",
        table=np.uint8([[1, 200], [90, 4], [7, 7]]),
    )
    assert [node for _, node in found(check(model))] == ["make_rows", "make_y"]


@needs_tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_pages_script_names_no_home_and_its_command_repeats_the_check(
    check, graph_file, tmp_path, monkeypatch, precision
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (project := tmp_path / "my project").mkdir()
    monkeypatch.chdir(project)
    norm(graph_file, "float", np.float32)
    np.savez(tmp_path / "loud.npz", x=noise(4, 64, scale=900))
    result = check("~/model.onnx", "~/loud.npz", precision=precision, out="~/checked")
    assert result.command == (
        f"cd ~/'my project' && labkit check {shlex.quote('~/model.onnx')} --inputs ../loud.npz "
        f"--precision {precision}"
    )
    page = html.unescape((tmp_path / "checked/report.html").read_text())
    assert result.command in page
    assert "labkit.load('~/checked/bundle')" in result.usage and 'labkit.load("bundle")' in page


TRAIN = """import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default={width})
{more}
options = parser.parse_args()
def make(): return torch.nn.Linear(options.width, 2), torch.randn(1, options.width)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["labkit", "check", "train.py:make", "--precision", "fp16"])
    yield lambda width=4, more="": (tmp_path / "train.py").write_text(
        TRAIN.format(width=width, more=more)
    )
    sys.modules.pop("train", None)


def test_a_script_parses_no_argument_of_labkits_and_is_read_again_after_an_edit(check, script):
    for width in (4, 16):
        script(width)
        assert check("train.py:make").inputs[0]["shape"] == [1, width]
    assert sys.argv[1] == "check"


def test_a_script_that_needs_arguments_or_lacks_its_function_is_explained(check, script, tmp_path):
    script(more="parser.add_argument('data')")
    with pytest.raises(UsageError, match="if __name__ == '__main__'"):
        check("train.py:make")
    with pytest.raises(UsageError, match="Name the function.*train.py:make$"):
        check("train.py")
    for missing in ("net.onnx", "net.py:make"):
        with pytest.raises(UsageError, match=f"{tmp_path}/net.* is not a file"):
            check(missing)


def test_ties_that_torch_settles_otherwise_than_its_export_are_no_finding(check):
    import torch

    class Best(torch.nn.Module):
        def forward(self, x):
            return x[x[:, 0].sign().topk(300).indices]

    assert found(check(Best(), torch.randn(2000, 4, generator=torch.manual_seed(0)))) == []


@pytest.mark.parametrize("slope", [1, -1])
def test_ties_inside_a_selection_are_no_finding_and_hide_none(check, slope):
    import torch

    class Detector(torch.nn.Module):
        def forward(self, x):
            rows = x[x[:, 0] > 0]
            torch._check(rows.shape[0] >= 50)
            best = rows[rows[:, 0].sign().topk(50).indices]
            return best[best[:, 1] * (slope if torch.compiler.is_exporting() else 1) > 0]

    result = check(Detector(), torch.randn(2000, 4, generator=torch.manual_seed(0)))
    assert ("export-mismatch" in dict(found(result))) == (slope < 0)


@needs_tensorrt
@pytest.mark.slow
def test_a_near_tie_in_a_pooling_window_is_followed_in_torch_and_in_16_bits(check):
    import torch
    from torch.nn import functional

    class Unpool(torch.nn.Module):
        def forward(self, x):
            top, at = functional.max_pool2d(x.tanh() + 3, 2, return_indices=True)
            return functional.max_unpool2d(top, at, 2)

    x = torch.randn(2, 3, 32, 32, generator=torch.manual_seed(0)) * 6
    result = check(Unpool(), x, precision="fp16")
    assert {finding.code for finding in result.findings} == {"max-pool-indices"}
    assert any("choices of the MaxPool" in note for note in result.notes), result.verdict


@pytest.mark.slow
def test_ties_in_a_sort_after_a_selection_are_no_export_mismatch(check):
    """As in the second stage of Faster R-CNN."""
    import torch

    class TwoStages(torch.nn.Module):
        def forward(self, x):
            chosen = x[x[:, 0] > 0]
            return chosen[(chosen[:, 1] * 2).round().sort(descending=True).indices]

    result = check(TwoStages(), torch.randn(2000, 4, generator=torch.manual_seed(0)))
    assert "export-mismatch" not in dict(found(result))


@needs_tensorrt
@pytest.mark.slow
def test_a_rewritten_dft_is_not_blamed_for_the_references_own_error(check, tmp_path):
    import torch

    class Vocoder(torch.nn.Module):
        def forward(self, x):
            return torch.fft.irfft(torch.complex(x, x.flip(0)), 1920)

    class Spectrum(torch.nn.Module):  # ONNX Runtime 1.23 has no irfft for export_onnx to run.
        def forward(self, x):
            return torch.view_as_real(torch.fft.rfft(x))

    x = torch.randn(4, 961, generator=torch.manual_seed(0))
    wave = {"x": Vocoder()(x)}
    assert labkit.export_onnx(Spectrum().eval(), wave, tmp_path / "own.onnx").check
    result = check(Vocoder(), x)
    assert result.bundle and not result.outside, result.verdict
