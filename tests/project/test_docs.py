import re
import runpy

import pytest

import labkit
from labkit.base.files import ROOT, read_data
from labkit.base.records.runs import read_run
from labkit.workbook.report.highlights import headlines, traps
from labkit.workbook.report.write import write_report

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    dead = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            dead.append(f"{target}#{anchor}")
    assert dead == []


def test_the_manual_has_every_public_name():
    shown = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES[2:])))
    assert set(dir(labkit)) - shown == set()


def test_the_figures_are_those_of_the_stored_results():
    script = runpy.run_path(str(ROOT / "benchmarks/figures.py"))
    pages = [path.read_text() for path in script["PAGES"]]
    assert list(map(script["filled"], pages)) == pages, "run: python benchmarks/figures.py"
    assert set(re.findall("<!-- table: (.*) -->", "".join(pages))) == set(script["TABLES"])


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
