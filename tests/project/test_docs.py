import re

import pytest

from labkit.base.files import ROOT, read_data
from labkit.base.records.runs import read_run
from labkit.workbook.report.highlights import headlines, traps
from labkit.workbook.report.write import write_report

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_run_opens_with_every_chapter_and_plot(tmp_path):
    (folder,) = ROOT.glob("results/*/reference")
    page = write_report(folder, tmp_path / "report.html").read_text()
    chapters, plots = list(folder.glob("[0-9]*.json")), list(folder.glob("plots/*.png"))
    assert chapters
    assert all(chapter.stem in page for chapter in chapters)
    assert page.count("data:image/png") == len(plots) > 0


def test_the_reference_run_has_every_headline_and_trap_that_the_report_looks_for():
    (folder,) = ROOT.glob("results/*/reference")
    run, wanted = read_run(folder), read_data("report.json")
    assert run.notices() == []
    found = [subject for chapter, subject, _ in headlines(run) if chapter in wanted["headlines"]]
    assert found == [pick["subject"] for picks in wanted["headlines"].values() for pick in picks]
    tried = [
        trap
        for trap, (state, _) in traps(run.records["03_silent_traps"]).items()
        if state != "not run"
    ]
    assert tried == list(wanted["traps"].values())


@pytest.mark.gpu
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, names = (
        re.search(r"```python\n(.*?)```", (ROOT / "docs/labkit.md").read_text(), re.S),
        {},
    )
    exec(script[1], names)
    assert [entry.comparison.passed for entry in names["contenders"].values()] == [True, True]
