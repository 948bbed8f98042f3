"""Both kinds of report in Chromium, with the network off."""

import shutil

import pandas as pd
import pytest
from browser import SCREENS, opened, page_faults
from sample_runs import (
    MARKUP,
    SAMPLE,
    add_check,
    add_notebook,
    copy_run,
    displayed,
    editing,
    printed,
)

from labkit.base.files import ROOT
from labkit.base.records.check import Finding
from labkit.base.records.runs import read_runs
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.write import write_comparison, write_report

(REFERENCE,) = ROOT.glob("results/*/reference")
LONG = "/encoder/layers.0/" + "attention_" * 30


@pytest.fixture
def awkward(tmp_path):
    """A run in which everything is too wide, or wants to be markup."""
    run = copy_run(tmp_path / LONG[-100:])
    with editing(run, "01_environment") as record:
        record["environment"]["board"] = record["environment"]["gpu"]["name"] = MARKUP + LONG
        record["problems"][0].update(message=LONG, fix=LONG)
    with editing(run) as record:
        record.update(status="failed", error=LONG, warnings=[LONG], parameters={LONG: LONG})
        record["measurements"].append({"name": LONG, "value": None, "unit": "", "reason": LONG})
    add_check(run, Finding(LONG, LONG, LONG, LONG, LONG, detail=LONG), model=LONG, notes=[LONG])
    (run / "03_silent_traps.json").write_text("{")
    table = pd.DataFrame([range(40)]).to_html()
    markdown = f"# {LONG}\n\n![far](chart.png) `{LONG}`\n\n$$\n{' + '.join('x' * 90)}\n$$"
    outputs = [printed(LONG), displayed("text/html", table + MARKUP)]
    add_notebook(run, markdown, f"name = {LONG!r}", outputs)
    return run


@pytest.mark.slow
def test_the_reference_report_has_no_fault(tmp_path):
    assert page_faults(write_report(REFERENCE, tmp_path / "report.html")) == []


@pytest.mark.slow
def test_an_awkward_report_has_no_fault(awkward):
    assert page_faults(write_report(awkward)) == []
    assert page_faults(awkward / "check/report.html") == []


@pytest.mark.slow
def test_a_comparison_has_no_fault(awkward, tmp_path):
    comparison = RunComparison(read_runs(SAMPLE, REFERENCE, awkward, SAMPLE))
    assert page_faults(write_comparison(comparison, tmp_path / "comparison.html")) == []


def test_the_first_screen_holds_the_stack_the_speedups_the_chapters_and_the_traps(tmp_path):
    with opened(write_report(REFERENCE, tmp_path / "report.html")) as (page, _):
        for part in (".facts", ".tiles", ".columns"):
            box = page.locator(part).bounding_box()
            assert box["y"] + box["height"] <= SCREENS["laptop"][1]


@pytest.mark.slow
def test_a_plots_labels_stay_readable_on_a_phone(tmp_path):
    with opened(write_report(SAMPLE, tmp_path / "report.html"), "phone") as (page, _):
        (scale,) = page.evaluate("[...document.images].map(i => i.width / i.naturalWidth)")
    assert scale * 9 * 110 / 72 > 9.5  # The pixels of a label of 9 points, drawn at 110 dpi.


@pytest.mark.slow
def test_a_faulty_page_is_found_out(tmp_path):
    path = tmp_path / "faulty.html"
    path.write_text(
        '<img src="gone.png"><script>oops()</script><a href="#nowhere">link</a>'
        '<details><summary>more</summary><div style="width: 500px">wide</div></details>'
    )
    faults = "\n".join(page_faults(path))
    for expected in ("failed: file:", "script error", "console:", "dead link", "no alt text"):
        assert expected in faults
    assert faults.count("scrolls sideways") == 1 and "when unfolded" in faults


@pytest.mark.slow
@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_holds_the_models_node_and_the_boards_faults(tmp_path, screen):
    run = shutil.copytree(REFERENCE, tmp_path / "run")
    with editing(run, "09_your_model") as record:
        record["checks"].clear()
    add_check(run, chapter="09_your_model")
    with opened(write_report(run), screen) as (page, _):
        for text in ("/head/Trilu", "Not ready: 1 problem.", "fp8 is wrong", "int8 does not build"):
            box = page.locator("header").get_by_text(text).first.bounding_box()
            assert box["y"] + box["height"] <= SCREENS[screen][1]
        page.get_by_role("link", name="check/report.html").click()
        assert page.locator("h1").inner_text() == "Check of net.onnx in fp16"
