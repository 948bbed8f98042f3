"""The table of models after public reports. On a GPU, each bundle also runs on new inputs."""

import csv
import runpy
import shlex
import sys

import numpy as np
import pytest
import torch
from rewriting import rewritten
from torch.utils import _pytree as pytree

import labkit
from labkit.base.files import ROOT
from labkit.base.records.bundle import read_manifest
from labkit.errors import ExportError

pytestmark = [pytest.mark.tensorrt, pytest.mark.slow]

CASES = ROOT / "tests/cases/export"
ROWS = list(csv.DictReader((CASES / "expected.tsv").read_text().splitlines(), delimiter="\t"))
REASONS = {
    "durations": lambda r: read_manifest(r.bundle).parts == ["part001.plan", "part002.plan"],
    "octave_spectrum": lambda r: 0 < r.fp32_share < 1,
    "rate_switch": lambda r: "'rate' has to be 16000" in str(r.notes),
}


def case(row):
    name = row["model"].removesuffix(".onnx").rpartition(":")[2]
    return pytest.param(name, row, id=name)


def changed(x):
    if not (torch.is_tensor(x) and x.is_floating_point()):
        return x
    return x * (0.8 + 0.2 * torch.rand(x.shape))


@pytest.mark.parametrize(("name", "row"), [case(row) for row in ROWS])
def test_a_case_ends_as_the_table_says(check, name, row, monkeypatch, this_board, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    words, feeds = shlex.split(row["arguments"]), CASES / f"{name}.feeds.npz"
    options = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    try:
        result = check(str(CASES / row["model"]), feeds if feeds.exists() else None, **options)
    except ExportError as error:
        assert row["outcome"] == "line" and "torch_cases.py:" in str(error)
        return
    if row["outcome"] == "line" and not result.bundle:
        assert "torch_cases.py:" in repr(result) and "float(" in result.findings[0].source
        return
    assert result.bundle and (row["outcome"] != "engine" or not result.outside), repr(result)
    assert REASONS.get(name, lambda _: True)(result), repr(result)
    if not this_board.gpu:
        return
    torch.manual_seed(1)
    if feeds.exists():
        given, file = (
            {n: changed(torch.tensor(a)) for n, a in np.load(feeds).items()},
            tmp_path / "m",
        )
        file.write_bytes((CASES / row["model"]).read_bytes())
        if any(found.code == "plugin-operator" for found in result.findings):
            file = rewritten(file)
        arguments, expected = [*given.values()], labkit.run_onnx(file, given)
    else:
        model, example = runpy.run_path(str(CASES / "torch_cases.py"))[name]()
        arguments = pytree.tree_map(changed, example if isinstance(example, tuple) else (example,))
        expected = torch.no_grad()(model)(*arguments)
    # TF32 alone, simulated on the CPU, puts mmdeploy_sampler 0.0056 off.
    loaded, limit = labkit.load(result.bundle), 3e-2 if "precision" in options else 1e-2
    for _ in range(5):  # The later calls are CUDA graphs.
        actual = loaded(*arguments)
        actual = list(actual.values()) if isinstance(actual, dict) else actual
        for ours, its in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
            labkit.compare(ours, its, labkit.Tolerance(limit, "new inputs")).require()


@pytest.mark.gpu
def test_a_regnet_with_group_norms_ends_in_a_bundle(check):
    """On Hopper, TensorRT-RTX 1.4 builds it and can then make no context."""
    torch.manual_seed(0)
    timm = pytest.importorskip("timm")
    model = timm.create_model("regnety_040_sgn", zero_init_last=False).eval()
    x, new = torch.randn(2, 1, 3, 224, 224)
    result = check(model, x, precision="fp16", time_budget=150)
    assert result.bundle and (result.outside_share or 0) < 0.5, repr(result)
    limit = labkit.Tolerance(3e-2, "new inputs")
    labkit.compare(labkit.load(result.bundle)(new), model(new).detach(), limit).require()
