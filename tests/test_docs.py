import re

import pytest

from labkit.files import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.gpu
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, names = (
        re.search(r"```python\n(.*?)```", (ROOT / "docs/labkit.md").read_text(), re.S),
        {},
    )
    exec(script[1], names)
    assert [entry.comparison.passed for entry in names["contenders"].values()] == [True, True]
