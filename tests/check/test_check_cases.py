"""The table of cases in tests/cases/check: each one's exit code, and the reason that it gives."""

import csv
import shlex
import sys

import pytest
from checking import found

import labkit
from labkit.base.files import ROOT
from labkit.errors import UsageError

pytestmark = pytest.mark.tensorrt

CASES = ROOT / "tests/cases/check"
ROWS = list(csv.DictReader((CASES / "expected.tsv").read_text().splitlines(), delimiter="\t"))
REASONS = {
    "baked_batch": lambda r: found(r) == [("fails-in-range", "y_node")],
    "range_overflow": lambda r: r.kept_fp32 == ["sq_node", "s_node", "y_node"],
    "branch_on_size": lambda r: "at x:1x64" in r.findings[0].message,
    "best_boxes": lambda r: r and r.fp32_share < 0.01 and "conv" not in str(r.kept_fp32),
    "shape_input": lambda r: any("'length'" in x and "at 5 only" in x for x in r.not_checked),
    "double": lambda r: any("fp64" in note and "runs it as fp32" in note for note in r.notes),
    "transposed_conv": lambda r: "stay in fp32" in r.findings[0].fix and r.findings[0].detail,
    "zero_point": lambda r: found(r) == [("zero-point", "y_node")],
    "sequence": lambda r: len(r.findings) == 1,
    "dynamic_quant": lambda r: "float model is the better start" in r.findings[0].fix,
}


def name_of(row):
    return row["model"].removesuffix(".onnx").rpartition(":")[2]


@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_a_case_ends_as_the_table_says(check, row, monkeypatch):
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("other releases refuse other things")
    monkeypatch.setattr(sys, "path", list(sys.path))
    words, feeds = shlex.split(row["arguments"]), CASES / f"{name_of(row)}.feeds.npz"
    options = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    arguments = str(CASES / row["model"]), feeds if feeds.exists() else None
    if row["exit"] == "2":
        with pytest.raises(UsageError, match="holds no value"):
            check(*arguments, **options)
        return
    result = check(*arguments, **options)
    assert row["exit"] in ("any", str(int(not result))), found(result)
    if row["repaired"] != "optional":
        assert (result.repaired is not None) == (row["repaired"] == "yes"), result.verdict
    assert REASONS.get(name_of(row), lambda _: True)(result)
    assert 0 <= result.fp32_share <= 1
    for finding in result.findings:
        assert len(finding.message) < 250 and "Myelin" not in finding.message
        assert not finding.message.rstrip(".").endswith("false")
