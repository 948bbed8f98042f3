"""labkit check on torch models."""

import sys

import onnx_ir as ir
import pytest
import torch
from checking import found

from labkit.check.problem.findings import source_line
from labkit.errors import ExportError, UsageError

pytestmark = pytest.mark.tensorrt

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(5000)

    def forward(self, scores, k):
        return self.norm(scores).topk(k)

def large(): return Net(), (torch.randn(2, 5000), 4000)
def alone(): return Net()
def broken(): raise KeyError("weights")
"""


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_net", None)


def test_a_finding_has_its_line_of_torch_code(check, users_folder):
    result = check("my_net:large")
    (finding,) = result.findings
    assert finding.code == "topk-too-large"
    assert finding.source.endswith("my_net.py:10: return self.norm(scores).topk(k)")
    assert "checked in eval mode" in result.notes[0]
    assert {path.name for path in users_folder.iterdir()} == {"my_net.py", "out"}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("my_net:nothing", "has no function 'nothing'"),
        ("my_net.py:alone", "returned a Net"),
        ("my_net:broken", "KeyError: 'weights'"),
        ("no_such_module:f", "No module named"),
        ("absent.py:f", "not a file"),
    ],
)
def test_an_unusable_function_is_explained(check, users_folder, target, cause):
    with pytest.raises(UsageError, match=cause):
        check(target)


def test_the_older_exporters_trace_gives_a_line_too():
    node = ir.node("Relu", [])
    node.doc_string = (
        "/env/site-packages/torch/nn/functional.py(1704): relu\n/project/net.py(12): forward\n"
    )
    assert source_line(node) == "/project/net.py:12"


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.drop = torch.nn.Linear(8, 8), torch.nn.Dropout()

    def forward(self, pair, *, gain=1.0):
        return {"sum": self.drop(self.mix(pair[0] + pair[1])) * gain, "first": pair[0].relu()}


def test_a_module_with_nested_inputs_is_exported_for_a_range_and_left_as_it_was(check):
    model, example = Pair(), {"pair": [torch.randn(1, 8), torch.randn(1, 8)], "gain": 2.0}
    result = check(model, example, precision="fp16", shapes="pair_*:1x8/1x8/4x8")
    assert found(result) == [] and model.training and model.drop.training
    assert [row["range"] for row in result.inputs] == ["1x8/1x8/4x8"] * 2
    assert {row["output"] for row in result.comparisons} == {"sum", "first"}
    assert result.applied == "fp16" and result.bundle


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_16_bits_is_checked_as_written(check, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(dtype)
    result = check(model, torch.randn(2, 8, dtype=dtype))
    assert found(result) == [] and result.comparisons[0]["nrmse"] > 0


class TwoFaced(torch.nn.Module):
    def forward(self, x):
        return x.sin() if torch.compiler.is_exporting() else x.cos()


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_an_export_that_differs_is_a_finding_and_one_that_fails_is_an_error(check, capsys):
    assert found(check(TwoFaced(), torch.randn(4))) == [("export-mismatch", "node_sin")]
    with pytest.raises(ExportError, match="could not export Branching"):
        check(Branching(), torch.randn(4))
    out, err = capsys.readouterr()
    assert out == "" and all(line.startswith("labkit: ") for line in err.splitlines())
