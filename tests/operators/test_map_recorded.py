"""A map in the record, in a report, and against another run's."""

import json

import jsonschema
import pandas as pd
import pytest
from boards import RTX_5060_TI
from browser import page_faults
from sample_runs import MARKUP, report_command, words

import labkit
from labkit.base.files import read_data
from labkit.base.records.runs import read_runs
from labkit.cli.terminal import print_verdicts
from labkit.errors import UsageError
from labkit.workbook import session
from labkit.workbook.report.changes import judge_operators
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.highlights import summarise
from labkit.workbook.report.write import write_comparison, write_report

BOARD = {
    "abs": "Abs right right",
    "col2im": "Col2Im refused repaired",
    "det": "Det refused refused",
    "gru": "GRU crashed crashed",
    "triu": "Trilu wrong repaired",
    "triu_neg": "Trilu wrong repaired",
}


def table(tests, ran=True):
    rows = [(name, *text.rsplit(" ", 2), ran) for name, text in tests.items()]
    return pd.DataFrame(rows, columns=["test", "operator", "tensorrt", "labkit", "ran"])


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "describe_board", lambda: RTX_5060_TI)

    def record(tests, ran=True):
        lab = labkit.Chapter("10_operator_map")
        lab.record_operators(table(tests, ran))
        lab.finish()
        return lab

    return record


def test_tests_with_the_same_outcomes_share_a_row(recorded):
    stored = json.loads((recorded(BOARD).folder / "10_operator_map.json").read_bytes())
    jsonschema.validate(stored, read_data("record.schema.json"))
    assert (stored["status"], len(stored["operators"])) == ("passed", 5)
    outcomes = {"tensorrt": "wrong", "labkit": "repaired", "ran": True}
    assert (
        stored["operators"][-1] == {"operator": "Trilu", "tests": ["triu", "triu_neg"]} | outcomes
    )


def test_reasons_and_counts_are_stored_with_each_operator_together(recorded):
    tests = {"a": "Resize right right", "abs": BOARD["abs"], "b": "Resize refused repaired"}
    outcomes = table(tests | {"c": tests["b"]})
    outcomes = outcomes.assign(tensorrt_detail=["", "", "crop", "antialias"], available=39)
    lab = recorded(BOARD)
    lab.record_operators(outcomes, {"Cast": "its types"})
    stored = read_runs(lab.folder)[0].records["10_operator_map"]
    rows = [(r["operator"], r["tensorrt_detail"], r["available"]) for r in stored.operators]
    assert rows == [("Abs", "", 39), *(("Resize", why, 39) for why in ("crop", "antialias", ""))]
    assert stored.not_tested == {"Cast": "its types"}


def test_a_test_that_is_wrong_through_labkit_fails_the_chapter_until_it_is_right(recorded):
    lab = recorded(BOARD | {"triu_neg": "Trilu wrong wrong"})
    assert (lab.record.status, len(lab.record.operators)) == ("failed", 6)
    assert lab.record.error == "Through labkit, these node tests are wrong: triu_neg."
    lab.record_operators(table(BOARD))
    assert (lab.record.status, len(lab.record.operators)) == ("passed", 5)
    with pytest.raises(UsageError, match="the table that map_operators"):
        lab.record_operators(BOARD)


def test_the_first_screen_and_the_terminal_have_the_line(recorded, capsys):
    lab = recorded(BOARD)
    print_verdicts([lab.record])
    top, rest = map(words, write_report(lab.folder).read_text().split("</header>"))
    line = (
        "Of 6 tests, 1 are right on TensorRT alone and 4 through labkit. "
        "TensorRT computes wrongly: Trilu. Crashed or timed out through labkit: GRU."
    )
    assert line in top and line in capsys.readouterr().out
    assert "GRU crashed crashed gru Trilu wrong repaired triu, triu_neg" in rest


def test_what_was_only_built_is_not_called_right(recorded):
    lab = recorded({"col2im": "Col2Im refused repaired"}, ran=False)
    line = "Of 1 tests, 0 build on TensorRT alone and 1 through labkit. None was run."
    assert summarise(lab.record.operators) == (line, "")


@pytest.mark.parametrize(
    ("before", "after", "verdict", "regresses_on"),
    [
        ("right", "repaired", None, []),
        ("builds?", "right", None, []),
        ("right", "builds?", None, []),
        ("builds?", "wrong", None, []),
        ("wrong", "repaired?", None, []),
        ("crashed", "builds?", None, []),
        ("crashed?", "builds?", "gained", []),
        ("refused?", "right", "gained", []),
        ("wrong", "right", "gained", []),
        ("wrong", "refused", "gained", []),
        ("right", "refused", "broke", ["labkit"]),
        ("builds?", "refused?", "broke", ["labkit"]),
        ("builds?", "crashed?", "broke", ["labkit", "tensorrt"]),
        ("refused", "wrong", "broke", ["labkit", "tensorrt"]),
        ("crashed", "wrong", "broke", ["labkit", "tensorrt"]),
        ("repaired", "crashed", "broke", ["labkit", "tensorrt"]),
    ],
)
def test_a_change_is_judged_on_each_side(before, after, verdict, regresses_on):
    def rows(text, *tests):  # A question mark is for a run without a GPU.
        outcomes = dict.fromkeys(("tensorrt", "labkit"), text.rstrip("?"))
        return [{"operator": "Op", "ran": "?" not in text, "tests": tests} | outcomes]

    found = list(judge_operators(rows(before, "both", "old"), rows(after, "both", "new")))
    assert [change.verdict for change in found] == ([verdict, verdict] if verdict else [])
    assert all(change.what.endswith(": both") for change in found)
    sides = ["labkit" if "labkit" in c.what else "tensorrt" for c in found if c.regression]
    assert sides == regresses_on


def test_a_comparison_lists_what_was_gained_and_broke(recorded, tmp_path, monkeypatch, capsys):
    old = recorded(BOARD).folder
    better = BOARD | {"abs": "Abs refused repaired", "det": "Det refused repaired"}
    worse = better | dict.fromkeys(["triu", "triu_neg"], "Trilu wrong refused")

    def report(tests):
        return report_command(
            monkeypatch, capsys, old, recorded(tests).folder, "--fail-on-regression"
        )

    code, output = report(better)
    assert code == 0
    assert "broke: Abs on TensorRT alone went from right to refused: abs\n" in output
    assert "gained: Det through labkit went from refused to repaired: det\n" in output
    code, output = report(worse)
    assert code == 1 and "Regressions: 1\n" in output
    assert "broke: Trilu through labkit went from repaired to refused: triu, triu_neg\n" in output
    page = words((tmp_path / "comparison.html").read_text())
    assert "broke Trilu through labkit went from repaired to refused: triu, triu_neg" in page
    assert "gained Det through labkit went from refused to repaired: det" in page


@pytest.mark.slow
def test_the_pages_hold_long_names_and_markup(recorded, tmp_path):
    odd = f"{'long_' * 20}{MARKUP}"
    old, new = (recorded({odd: f"{MARKUP} {o} right"}).folder for o in ("right", "wrong"))
    pages = write_report(new), write_comparison(RunComparison(read_runs(old, new)))
    for page in pages:
        assert page_faults(page) == [] and odd in words(page.read_text())


@pytest.mark.parametrize(
    ("tests", "drawn", "named"),
    [
        (BOARD, ["Trilu (2 of 2)", "GRU (1 of 1)", "Det (1 of 1)", "Col2Im (1 of 1)"], ["Abs"]),
        ({"abs": BOARD["abs"]}, [], ["Abs"]),
        ({"det": BOARD["det"]}, ["Det (1 of 1)"], []),
    ],
)
def test_the_plot_draws_the_worst_first_and_names_the_rest(recorded, tests, drawn, named):
    figure = labkit.plot_operators(table(tests), "Title")
    recorded(tests).save_plot(figure, "map", "The map.")
    panels = [axes for axes in figure.axes if axes.axison]
    assert [label.get_text() for axes in panels for label in axes.get_yticklabels()] == drawn
    assert [line.split()[0] for line in figure.get_supxlabel().splitlines()[1:]] == named
    widths = [bar.get_width() for axes in panels for bar in axes.patches]
    assert sum(widths) == 2 * len(drawn)
