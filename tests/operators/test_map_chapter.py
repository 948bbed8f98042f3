"""Chapter 10's cells that need a GPU, with stand-ins for the map and the engines."""

import re

import nbformat
import pandas as pd
import pytest
import torch
from boards import RTX_5060_TI

import labkit
from labkit.base.files import ROOT
from labkit.errors import BuildError
from labkit.workbook import session

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("node_tests")]
UPPER, LOWER = " [0 3 5 2 4]", " [9 3 0 0 0]"


@pytest.fixture
def run_chapter(tmp_path, monkeypatch, capsys):
    def run(**unusual):
        def mapped(tests, **_):
            rows = [(t.name, t.operator, *unusual.get(t.name, ("right", "right"))) for t in tests]
            table = pd.DataFrame(rows, columns=["test", "operator", "tensorrt", "labkit"])
            return table.assign(tensorrt_detail="", labkit_detail="", ran=True)

        def engine(file, inputs, guard=True):
            if file.stem != "triu":
                raise BuildError("refusing to build a wrong engine")
            return {"y": (torch.triu if guard else torch.tril)(torch.tensor(inputs["x"]))}

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(session, "describe_board", lambda: RTX_5060_TI)
        monkeypatch.setattr("numpy.set_printoptions", lambda **_: None)
        monkeypatch.setitem(vars(labkit), "map_operators", mapped)
        monkeypatch.setitem(vars(labkit), "build_and_run", engine)
        names, printed = {}, {}
        for cell in nbformat.read(ROOT / "notebooks/10_operator_map.ipynb", 4).cells:
            if cell.cell_type == "code":
                exec(re.sub("^%step.*", "", cell.source), names)
                printed[cell.id] = capsys.readouterr().out
        return names["lab"].record, printed["open"]

    return run


def test_it_opens_triu_and_records_the_share_that_is_right(run_chapter):
    record, opened = run_chapter(abs=("wrong", "refused"), triu=("wrong", "repaired"))
    alone, through = opened.split("TensorRT alone: y")[1].split("labkit: y")
    assert LOWER in alone and UPPER in through and record.status == "passed"
    total = sum(len(row["tests"]) for row in record.operators)
    shares = {m["side"]: m["value"] for m in record.measurements if m["name"] == "share_right"}
    assert shares == pytest.approx({"tensorrt": 1 - 2 / total, "labkit": 1 - 1 / total})


def test_a_board_may_get_nothing_wrong(run_chapter):
    record, opened = run_chapter()
    assert record.status == "passed" and "no test has tensorrt == 'wrong'" in opened


def test_it_fails_only_after_everything_is_recorded(run_chapter):
    record, opened = run_chapter(abs=("wrong", "wrong"))
    assert (record.status, len(record.plots)) == ("failed", 1) and record.error.endswith(": abs.")
    assert "Expected: y" in opened and "labkit: refusing to build" in opened
