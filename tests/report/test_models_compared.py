"""A checked model that got worse is a regression, and one that got better is said to be."""

from pathlib import Path

import pytest
from sample_runs import MARKUP, report_command, words

from labkit.base.records.chapter import Record
from labkit.base.records.check_rows import unrecorded_checks
from labkit.base.records.runs import read_runs
from labkit.workbook.report.changes import judge_models
from labkit.workbook.report.comparison import RunComparison

ON_GPU = {"board": "rig", "gpu": {"name": "H200"}, "tensorrt": {"version": "1.4"}}


def check(status, *nodes, model="/models/net.onnx"):
    said = {"code": "topk-too-large", "message": f"Too many. {MARKUP}", "fix": "Ask for fewer."}
    findings = [said | {"node": node, "repaired": status == "repaired"} for node in nodes]
    row = {"model": model, "precision": "fp16", "status": status, "verdict": "", "page": None}
    return row | {"findings": findings}


def record(*checks, environment=ON_GPU, **figures):
    rows = [{"name": name, "value": value, "unit": ""} for name, value in figures.items()]
    status = {"status": "passed", "error": None}
    return Record("09_your_model", environment, {}, **status, measurements=rows, checks=[*checks])


def counted(findings, unrepaired):
    """As a record that has only the counts is loaded."""
    found = record(findings=findings, unrepaired_findings=unrepaired)
    found.parameters = {"model": "net.onnx", "precision": "fp16"}
    found.checks = unrecorded_checks(vars(found), Path(__file__).parent)
    return found


def judged(before, after):
    changes = judge_models(before, after)
    return [(change.verdict, *(found["node"] for found in change.findings)) for change in changes]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["passed"], ["repaired", "a"], [("worse", "a")]),
        (["partial"], ["failed", None], [("worse", None)]),
        (["repaired", "a"], ["failed", "a"], [("worse", "a")]),
        (["repaired", "a"], ["failed", "a", "b"], [("worse", "b")]),
        (["repaired", "a"], ["repaired", "a", "b"], [("worse", "b")]),
        (["failed", "a"], ["failed", "a", "b"], [("worse", "b")]),
        (["failed", "a", "b"], ["failed", "c"], [("worse", "c")]),
        (["failed", "a", "b"], ["failed", "b", "a"], []),
        (["failed", "node_TopK_3"], ["failed", "node_TopK_1"], []),
        (["passed"], ["partial"], []),
        (["partial"], ["passed"], []),
        (["failed", "a", "b"], ["failed", "a"], [("better",)]),
        (["failed", "a"], ["repaired", "a", "b"], [("better",)]),
        (["repaired", "a"], ["passed"], [("better",)]),
        (("repaired", "a"), ("hybrid", "a"), [("worse", "a")]),
        (("failed", "a"), ("hybrid", "a"), [("better",)]),
    ],
)
def test_a_model_is_judged_by_its_status_and_then_its_findings(before, after, expected):
    assert judged(record(check(*before)), record(check(*after))) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (counted(0, 0), counted(1, 1), ["worse"]),
        (counted(2, 0), counted(3, 0), ["worse"]),
        (counted(3, 1), counted(3, 2), ["worse"]),
        (counted(2, 2), counted(2, 0), ["better"]),
        (counted(1, 0), record(check("repaired", "a")), []),
        (record(check("repaired", "a")), counted(1, 0), []),
        (counted(0, 0), record(check("failed", "a")), ["worse"]),
        (record(check("repaired", "a")), counted(1, 1), ["worse"]),
    ],
)
def test_a_record_with_only_counts_is_judged_by_those(before, after, expected):
    assert [change.verdict for change in judge_models(before, after)] == expected


@pytest.mark.parametrize("lost", ["gpu", "tensorrt"])
def test_a_fault_that_could_not_be_looked_for_is_not_mended(lost):
    blind = record(check("partial"), environment=ON_GPU | {lost: None})
    assert judged(record(check("failed", "a")), blind) == [("unproven",)]


def test_several_checks_are_paired_by_model():
    good, bad = check("passed", model="good.onnx"), check("failed", "a", model="bad.onnx")
    assert judged(record(good, bad), record(bad, good)) == []
    assert judged(record(good), record(bad, good)) == judged(None, record(bad)) == [("worse", "a")]
    (dropped,) = judge_models(record(good, bad), record(good))
    assert (dropped.verdict, dropped.what) == ("worse", "bad.onnx in fp16 is no longer checked")


def test_the_comparisons_of_a_repair_may_go_with_it(tmp_path):
    record(check("repaired", "a"), nrmse=0.0).save(tmp_path / "a")
    record(check("passed")).save(tmp_path / "b")
    assert RunComparison(read_runs(tmp_path / "a", tmp_path / "b")).regressions == []


def test_the_terminal_and_the_top_of_the_page_name_the_finding(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    record(check("partial", model="topk_3840.onnx")).save(tmp_path / "good")
    record(check("failed", "y_TopK", model="topk_3841.onnx")).save(tmp_path / "bad")

    def report(*runs):
        code, output = report_command(monkeypatch, capsys, *runs, "--fail-on-regression")
        return code, output, words((tmp_path / "comparison.html").read_text().split("</header>")[0])

    code, *texts = report("good", "bad")
    assert code == 1
    for text in texts:
        assert "topk_3841.onnx in fp16 (not ready: 1 problem, 1 unrepaired)" in text
        assert "topk-too-large at" in text and "y_TopK" in text and MARKUP in text
    code, output, top = report("bad", "good")
    assert code == 0 and "09_your_model better:" in output and "Other changes : 1" in top


def scored(value, limit=0.95, metric="top1"):
    row = {"name": "engine", "output": "y", "metric": metric, "value": value, "limit": limit}
    row |= {"at_least": True, "perfect": 1.0, "samples": 9, "worst": 0.0, "worst_sample": MARKUP}
    return record(check("passed") | {"metrics": [row | {"problem": None}]})


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (scored(0.985), []),
        (scored(0.96), [("worse", "net.onnx in fp16: top1 of 'y' went from 99% to 96%")]),
        (scored(0.96, 0.5), [("worse", "net.onnx in fp16: top1 of 'y' went from 99% to 96%")]),
        (
            record(check("passed")),
            [("worse", "net.onnx in fp16: top1 of 'y' is no longer measured")],
        ),
    ],
)
def test_a_metric_that_slips_is_a_regression_before_it_fails(after, expected):
    assert [(c.verdict, c.what) for c in judge_models(scored(0.99), after)] == expected
    assert "worse" not in [change.verdict for change in judge_models(after, scored(0.99))]
