"""A model that cannot be exported is told its module, its line and a way forward."""

import numpy as np
import pytest
import torch
from torch import nn

import labkit
from labkit.errors import ExportError


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Untranslated(nn.Module):
    def forward(self, x):
        return torch.linalg.matrix_exp(x)


class InAHelper(nn.Module):
    def forward(self, x):
        return self.grown(x) + 1

    def grown(self, x):
        return x.matrix_exp()


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.unwrap(x.detach().numpy()))


class OfOneSize(nn.Module):
    def forward(self, x):
        return torch.ones(3) @ x


@pytest.mark.parametrize(
    ("kind", "code", "why"),
    [
        (Branching, "x.sum() > 0", "torch.where"),
        (Untranslated, "matrix_exp(x)", "no ONNX for aten.linalg_matrix_exp"),
        (InAHelper, "x.matrix_exp()", "no ONNX for aten.linalg_matrix_exp"),
        (ThroughNumpy, "np.unwrap", "with numpy"),
        (OfOneSize, "torch.ones(3) @ x", "axis 0 of 'input' was fixed at 3"),
    ],
)
def test_the_error_names_the_module_and_the_line(kind, code, why, tmp_path, capfd):
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), kind())).eval()
    dynamic = {"input": {0: "rows"}} if kind is OfOneSize else None
    with pytest.raises(ExportError, match=why) as caught:
        inputs = {"input": torch.randn(3, 3)}
        labkit.export_onnx(model, inputs, tmp_path / "m.onnx", dynamic=dynamic, trace=True)
    error = caught.value
    assert error.module == (None if dynamic else "1.1")
    assert "test_failures.py:" in error.source and code in error.source
    assert error.source in str(error) and "labkit.accelerate" in str(error)
    assert len(str(error).splitlines()) == 5 and "Traceback" in error.log.read_text()
    assert capfd.readouterr() == ("", "")


class Masked(nn.Module):
    def __init__(self, in_torch):
        super().__init__()
        self.in_torch = in_torch

    def forward(self, x, mask):
        return x * mask if self.in_torch and not torch.compiler.is_exporting() else x + 0.0


@pytest.mark.tensorrt
def test_a_check_takes_an_input_that_is_unused_unless_only_the_export_ignores_it(check):
    example = torch.randn(2, 3), torch.ones(2, 3, dtype=torch.long)
    result = check(Masked(in_torch=False), example, shapes="*:1x3/2x3/4x3")
    assert result.bundle and [row["name"] for row in result.inputs] == ["x", "mask"]
    with pytest.raises(ExportError, match="'mask'.* was lost"):
        check(Masked(in_torch=True), example)
