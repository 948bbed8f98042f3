"""Chapter 09 on one model after another, with cells skipped as a reader skips them."""

from pathlib import Path

import nbformat
import pytest

from labkit.base.files import ROOT

CELLS = {cell.id: cell for cell in nbformat.read(ROOT / "notebooks/09_your_model.ipynb", 4).cells}
BEGIN, OPEN, VERDICT = ["cell-02"], ["cell-04", "cell-06", "metric-2"], ["cell-18"]


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.usefixtures("check")
def test_a_skipped_section_never_records_the_model_before(graph_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = "g (float[4] x) => (float[4] y) { y = Neg(x) }", {}

    def run(model, cells):
        exec(CELLS["cell-01"].source, names)
        names.update(model=str(graph_file(text, model)), precision="fp32")
        for cell in cells:
            exec(CELLS[cell].source, names)
        return [Path(row["model"]).name for row in names["lab"].record.checks]

    assert run("first.onnx", [*BEGIN, *OPEN, *VERDICT]) == ["first.onnx"]
    assert run("second.onnx", [*BEGIN, *OPEN, *VERDICT]) == ["second.onnx"]
    with pytest.raises(AttributeError, match="findings"):
        run("third.onnx", [*BEGIN, *VERDICT])
