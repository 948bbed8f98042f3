"""Wrong results and failed builds are findings about the board, and not gaps."""

import pytest
from boards import RTX_5060_TI
from sample_runs import words

import labkit
from labkit.base.files import ROOT
from labkit.base.records.runs import read_run
from labkit.cli.terminal import print_verdicts
from labkit.engine.measure.timings import Stats, Timing, Timings
from labkit.workbook import session
from labkit.workbook.report.highlights import faults
from labkit.workbook.report.write import write_report

REFERENCE = ROOT / "results/h100/reference"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "describe_board", lambda: RTX_5060_TI)
    return labkit.Chapter("10_mine")


def told(record):
    return [f"{fault.subject} {fault.outcome}" for fault in faults(record)]


def test_the_h200s_faults_are_on_the_first_screen_and_in_the_terminal(tmp_path, capsys):
    records = read_run(REFERENCE).records
    expected = ["fp32 does not build", "int8 does not build", "tf32 is wrong", "fp8 is wrong"]
    assert {name: told(r) for name, r in records.items() if told(r)} == {"08_precision": expected}
    page = write_report(REFERENCE, tmp_path / "report.html").read_text()
    assert " ; ".join(expected) in words(page.split("</header>")[0])
    assert "on this board with resnet18: fp32" in words(page)
    print_verdicts(list(records.values()))
    assert "found: 08_precision: fp8 is wrong\n" in capsys.readouterr().out


def test_one_models_fault_does_not_hide_anothers_in_the_same_mode(lab):
    lab.measure("usable", False, mode="int8", reason="it aborts")
    lab.measure("usable", False, mode="int8", subject="large", reason="no memory")
    lab.measure("nrmse", 0.01, mode="int8", subject="digits")
    assert told(lab.record) == ["int8 does not run", "int8 (subject: large) does not run"]


def test_a_wrong_contender_is_one_fault_and_has_no_speedup(lab):
    right = Timing(labkit.compare(1.0, 1.0), {"gpu": Stats(1.0, 1.0, 0.03, 10)})
    timings = Timings({"engine": Timing(labkit.compare(1.1, 1.0), {}), "eager": right})
    lab.record_timings(timings, clocks=["gpu"], batch=8)
    lab.record_speedup(timings, "engine", over="eager")
    lab.record_speedup(timings, "eager", over="engine")
    lab.measure("power", None, "W", reason="no sensor", contender="engine", batch=8)
    assert told(lab.record) == ["engine (batch: 8) is wrong"]
    glance = words(write_report(lab.folder).read_text().split("</header>")[0])
    assert "engine (batch: 8) is wrong" in glance and "×" not in glance


@pytest.mark.parametrize(
    ("actual", "tolerance", "labels", "expected"),
    [
        (1.02, "fp16", {"contender": "engine"}, ["engine is wrong"]),
        (float("nan"), "fp16", {}, ["an output is wrong"]),
        (1.001, "fp16", {}, []),
        (1.5, labkit.Tolerance(1.0, "it is a rough guess"), {}, []),
        (2.0, "fp16", {"mistake": "BGR"}, []),
        (2.0, "fp16", {"trap": "mine"}, []),
    ],
)
def test_a_comparison_is_judged_by_its_own_tolerance(lab, actual, tolerance, labels, expected):
    lab.record_comparison(labkit.compare(actual, 1.0, tolerance), **labels)
    assert told(lab.record) == expected


@pytest.mark.parametrize("actual", [2.0, float("nan")])
def test_a_plainly_wrong_result_is_told_from_its_errors_alone(lab, actual):
    lab.record_comparison(labkit.compare(actual, 1.0), contender="engine")
    assert lab.record.measurements.pop()["name"] == "matches"
    assert told(lab.record) == ["engine is wrong"]


def test_an_engine_without_outputs_does_not_run_and_a_skipped_one_is_no_fault(lab):
    lab.measure("nrmse", 0.02, mode="int8", on="ONNX Runtime")
    lab.measure("usable", False, mode="int8", reason="it aborts")
    lab.can_run("compare", needs="gpu", unless="no time", measures={"nrmse": "", "max_error": ""})
    assert told(lab.record) == ["int8 does not run"]
