"""A chapter in a real JupyterLab."""

import shutil

import pytest
from commands import broken_stack, records, snapshot, write_chapter
from examples import EXAMPLES
from jupyter import opened_in_lab

import labkit
from labkit.base.files import ROOT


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


@pytest.mark.slow
@pytest.mark.tensorrt
def test_chapter_09_shows_a_finding_with_its_fix_and_says_where_it_sought_a_model(
    tmp_path, graph_file
):
    if not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        pytest.skip("other releases refuse other things")
    graph_file(EXAMPLES["build-failed"], name="up.onnx")
    shutil.copy(ROOT / "notebooks/09_your_model.ipynb", tmp_path)
    with opened_in_lab(tmp_path, "09_your_model.ipynb") as notebook:
        first, opening = notebook.find('precision = "fp16"'), notebook.find("check.inputs()")
        others = 'inputs, precision, shapes, seed = "", "bf16", "", 0'
        others += '\nmetric = tolerance = reference = preprocess = ""'
        notebook.edit(first, f'model = "upp.onnx"\n{others}')
        notebook.run_from(0)
        _progress, said = filter(str.strip, notebook.output(opening).splitlines())
        assert f"{tmp_path}/upp.onnx is not a file" in said

        notebook.edit(first, f'model = "up.onnx"\n{others}')
        notebook.run_from(0)
        shown = notebook.output(verdict := notebook.find("record_check"))
        assert "Node make_y. TensorRT builds this ConvTranspose in fp32, and not in bf16." in shown
        assert "Fix: Let this node stay in fp32" in shown and "Kept in fp32: 'make_y'" in shown
        assert (tmp_path / notebook.cell(verdict).locator("a").last.inner_text()).is_file()
