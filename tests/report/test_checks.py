"""A check's verdict on its own page, in a run's report and in the terminal."""

import json
import shutil

import pytest
from nbformat.v4 import new_output
from sample_runs import (
    MARKUP,
    SAMPLE,
    add_check,
    add_notebook,
    check_result,
    copy_run,
    editing,
    words,
)

from labkit.base.files import ROOT
from labkit.base.records.chapter import Record
from labkit.base.records.check import Finding
from labkit.base.records.runs import read_run
from labkit.cli.terminal import print_verdicts
from labkit.workbook.report.write import write_report

CHAPTER = "09_your_model"


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


@pytest.fixture
def released(tmp_path):
    """Chapter 09 as the first release stored it: two counts, and a folder with the check."""
    folder = tmp_path / "released"
    shutil.copytree(SAMPLE.with_name("check"), folder / "check")
    shutil.copy(ROOT / f"results/h100/reference/{CHAPTER}.json", folder)
    check = json.loads((folder / "check/check.json").read_bytes())
    with editing(folder, CHAPTER) as record:
        record.pop("checks", None)
        record["started_at"] = check["started_at"]
        record["measurements"] = [
            {"name": "findings", "value": 1, "unit": ""},
            {"name": "unrepaired_findings", "value": 0, "unit": ""},
        ]
    return folder


def first_screen(run):
    return words(write_report(run).read_text("utf-8").split("</header>")[0])


def terminal(run, capsys, chapter="02_tinyblock"):
    print_verdicts([Record.load(run / f"{chapter}.json")])
    return " ".join(capsys.readouterr().out.split())


def test_the_checks_page_gives_each_finding_its_own_fix_and_state(tmp_path):
    check_result(
        tmp_path,
        Finding("build-failed", "a", "A fails.", "Fix one.", repaired=True, detail="Myelin <x>"),
        Finding("build-failed", "b", "B fails.", "Fix one.", "net.py:3: y = f(x)"),
        Finding("build-failed", "c", "C fails.", "Fix two."),
        Finding("build-failed", "d", "D fails.", "Fix two."),
        changes=["Kept a in fp32."],
        notes=["fp64 runs as fp32."],
        not_checked=["Real inputs."],
        usage="import labkit",
        command="labkit check net.onnx",
    )
    page = (tmp_path / "report.html").read_text()
    assert (
        "Findings build-failed not repaired Node b . B fails. net.py:3: y = f(x) Fix: Fix one. "
        "build-failed not repaired Node c . C fails. Node d . D fails. Fix: Fix two. "
        "build-failed repaired Node a . A fails. The original message Myelin <x> Fix: Fix one. "
        "What the repair changed Kept a in fp32. Notes fp64 runs as fp32. Not checked Real inputs. "
        "Repeat the check labkit check net.onnx"
    ) in words(page)
    assert "<pre>Myelin &lt;x&gt;</pre></details>" in page


def test_a_page_has_no_heading_over_nothing(tmp_path):
    check_result(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert [h for h in ("Notes", "repair changed", "Repeat", "<details") if h in page] == []


def test_a_model_that_is_wrong_on_the_gpu_shows_its_node_everywhere(run, capsys):
    add_check(run)
    glance, said = first_screen(run), terminal(run, capsys)
    assert "not ready . engine-mismatch at /head/Trilu . Not ready: 1 problem." in glance
    assert "02 TinyBlock passed model not ready: 1 problem" in glance
    assert "at node /head/Trilu (not repaired) It is wrong. Fix: Do not ship it." in said
    assert "02_tinyblock passed model not ready: 1 problem" in said


def test_the_worst_check_comes_first_and_gives_the_row_its_words(run):
    add_check(run, Finding("x", "n", "M.", "F.", repaired=True), status="repaired", model="a.onnx")
    add_check(run, model="b.onnx")
    glance = first_screen(run)
    assert glance.index("b.onnx") < glance.index("a.onnx")
    assert "model not ready: 2 problems" in glance


def test_many_findings_are_counted_at_a_glance_and_listed_in_the_chapter(run, capsys):
    add_check(run, *(Finding("dft", f"node{n}", "M.", "F.") for n in range(9)))
    assert "dft at node0 , node1 , node2 and 6 more" in first_screen(run)
    assert "node0 and 8 more" in terminal(run, capsys)
    assert "Node node8" in words(write_report(run).read_text())


def test_a_check_is_shown_once_where_the_notebook_shows_it(run):
    add_check(run)
    outputs = [
        new_output("display_data", {"text/html": "stale"}, metadata={"labkit_check": index})
        for index in (0, 0, 7)
    ]
    add_notebook(run, outputs=outputs, chapter="02_tinyblock")
    text = words(write_report(run).read_text())
    assert text.count("Do not ship it.") == 1 and "stale" not in text
    assert "check/report.html" in text


def test_the_link_leads_from_wherever_the_report_is_written(run, tmp_path):
    add_check(run)
    assert 'href="check/report.html"' in write_report(run).read_text()
    assert 'href="run/check/report.html"' in write_report(run, tmp_path / "a.html").read_text()


@pytest.mark.parametrize("page", [None, "gone.html", "../outside.html"])
def test_there_is_no_link_to_a_page_that_the_run_lacks(run, tmp_path, page):
    add_check(run)
    (tmp_path / "outside.html").touch()
    with editing(run) as record:
        record["checks"][0]["page"] = page
    text = write_report(run).read_text()
    assert "Do not ship it." in text and "own page" not in text


def test_a_checks_text_stays_text(run, capsys):
    text = MARKUP + "[red]\x1b[2J"
    found = Finding(text, text, text, text, text, detail=text)
    add_check(run, found, model=text, verdict=text, changes=[text], notes=[text])
    for page in (write_report(run), run / "check/report.html"):
        assert "<script" not in page.read_text() and MARKUP in words(page.read_text())
    said = terminal(run, capsys)
    assert "\x1b" not in said and "[red]\\x1b[2J" in said


def test_a_released_run_gets_its_verdict_from_the_checks_folder(released, capsys):
    (check,) = read_run(released).records[CHAPTER].checks
    assert (check["status"], check["page"]) == ("repaired", "check/report.html")
    assert Record.load(released / f"{CHAPTER}.json").checks == [check]
    node = check["findings"][0]["node"]
    assert f"uint8-inside at {node}" in first_screen(released)
    assert f"uint8-inside at node {node} (repaired)" in terminal(released, capsys, CHAPTER)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        (CHAPTER, {"measurements": []}),
        (CHAPTER, {"started_at": "2020-01-01T00:00:00+00:00"}),
        ("check/check", {"findings": []}),
        ("check/check", {"findings": [3]}),
        ("check/check", {"format": 2}),
    ],
)
def test_a_check_that_is_anothers_or_unreadable_is_not_adopted(released, file, change):
    with editing(released, file) as stored:
        stored.update(change)
    assert not any(check["page"] for check in read_run(released).records[CHAPTER].checks)


def test_the_counts_speak_for_a_check_whose_folder_is_gone(released):
    shutil.rmtree(released / "check")
    with editing(released, CHAPTER) as record:
        record["measurements"][1]["value"] = 1
    glance = first_screen(released)
    assert "model not ready: 1 problem" in glance and "The check's own files are not" in glance
