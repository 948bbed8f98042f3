"""A chapter in a real JupyterLab."""

import pytest
from commands import broken_stack, records, snapshot, write_chapter
from jupyter import opened_in_lab


@pytest.mark.slow
def test_a_changed_parameter_never_reaches_the_earlier_record(tmp_path):
    def measured():
        found = [records(folder)["10_mine"] for folder in sorted(tmp_path.glob("results/*/*"))]
        return [(r["parameters"]["size"], r["measurements"][0]["value"]) for r in found]

    write_chapter(tmp_path, "10_mine", "lab.finish();")
    with opened_in_lab(tmp_path, "10_mine.ipynb", **broken_stack(tmp_path / "stack")) as notebook:
        notebook.run_from(0)
        assert "10_mine: passed" in notebook.output(3)
        before = snapshot(tmp_path / "results")

        notebook.edit(0, "size = 2\nlabel = 'a'\nquick = False")
        notebook.run(0)
        notebook.run_from(section := notebook.find("lab.measure"))
        assert measured() == [(1, 1)] and snapshot(tmp_path / "results") == before
        assert "size has changed from 1 to 2" in notebook.output(section)
        assert len(notebook.output(section).strip().splitlines()) == 1

        notebook.run_from(notebook.find("labkit.Chapter"))
        assert measured() == [(1, 1), (2, 2)]
