"""The report of one run."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from nbformat.v4 import new_output
from PIL import Image
from sample_runs import (
    MARKUP,
    PLOT,
    add_notebook,
    copy_run,
    displayed,
    editing,
    printed,
    rows,
    words,
)

import labkit
from labkit.errors import UsageError
from labkit.plots import save_png
from labkit.workbook.report.write import write_report


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


def page_of(run):
    return write_report(run).read_text("utf-8")


def first_screen(run):
    return words(page_of(run).split("</header>")[0])


def test_the_first_screen_comes_from_the_records(run):
    before = first_screen(run)
    for expected in (
        "NVIDIA H200",
        "TensorRT-RTX 1.4.0.76",
        "5 chapters: 3 passed , 2 partial",
        "4.41× TinyBlock engine fp16 over eager fp16",
        "4. fp32 is computed as TF32 live",
        "6. fp16 overflows on real data not run",
        "trtexec is not installed",
    ):
        assert expected in before
    with editing(run) as record:
        rows(record, name="speedup", over="eager fp16")[0]["value"] = 0.5
    with editing(run, "03_silent_traps") as record:
        rows(record, name="trap_is_live", trap="4 TF32")[0]["value"] = False
    with editing(run, "08_precision") as record:
        rows(record, name="speedup", contender="fp16")[0].update(value=None, reason="it is wrong")
    after = first_screen(run)
    assert "0.50× TinyBlock" in after and "TF32 absent" in after
    assert "no result resnet18 engine fp16 over torch it is wrong" in after


def test_a_chapter_of_ones_own_has_a_title_and_a_headline(run):
    (run / "02_tinyblock.json").rename(run / "10_my_detector.json")
    with editing(run, "10_my_detector") as record:
        record["chapter"] = "10_my_detector"
    assert "4.41× My detector engine fp16 over eager fp16" in first_screen(run)


def test_a_claim_stands_beside_this_boards_figure_under_its_sources_hardware(run):
    text = words(page_of(run))
    assert re.search(r"Orin Nano Super at 15 W[^)]*\) At its own .*? 1.08 1.998 differs", text)
    assert "not run There is no right fp32 or TF32 engine" in text
    assert "Not run on this machine cross-check with trtexec (trtexec is not installed)" in text


@pytest.mark.parametrize("status", ["passed", "partial", "failed"])
def test_the_chapter_list_leads_to_each_claim_that_differs_and_to_its_reason(run, status):
    with editing(run, "06_graphs_and_profiles") as record:
        claim = record["claims"][0] | {"verdict": "differs", "published": 2, "measured": 5.0}
        explained = {"id": "b", "published": True, "measured": False, "explanation": MARKUP}
        record.update(status=status, claims=[claim, claim | explained])
    top, rest = page_of(run).split("</header>")
    assert 'href="#06_graphs_and_profiles/claims">2 claims' in top
    listed = words(rest.split('id="06_graphs_and_profiles/claims"')[1].split("</div>")[0])
    assert "2.5 times" in listed and MARKUP in listed and "<script" not in rest


def test_a_step_is_folded_under_its_name(run):
    source = '%step gpu "time <b> engines", unless=quick\nsize = 1'
    add_notebook(run, source=source, outputs=[printed("Not run: time <b> engines (no GPU).")])
    name = re.search('<details class="source"><summary>(.*?)</summary>', page_of(run))[1]
    assert "time &lt;b&gt; engines" in name and "GPU" in name


def test_a_records_text_stays_text(run):
    with editing(run) as record:
        record["measurements"].append({"name": MARKUP, "value": 1, "unit": MARKUP, MARKUP: MARKUP})
        record.update(error=MARKUP, warnings=[MARKUP, "\ud800"], parameters={MARKUP: MARKUP})
        record["plots"] = [{"file": PLOT, "description": MARKUP}]
    with editing(run, "01_environment") as record:
        record["environment"]["board"] = record["problems"][0]["fix"] = MARKUP
    page = page_of(run)
    assert "<script" not in page and 'src="missing' not in page
    assert f"TensorRT lab report: {MARKUP}" in words(page)


def test_a_notebook_is_rendered_with_its_code_folded_and_its_plot_once(run):
    plot = displayed("image/png", (run / PLOT).read_bytes())
    outputs = [
        printed("10%\r"),
        printed("\x1b[32m100%\x1b[0m <b>\n"),
        plot,
        plot,
        displayed("text/html", pd.DataFrame({"GPU µs": [65]}).to_html()),
        new_output("error", ename="E", evalue="", traceback=["\x1b[31mValueError\x1b[0m: no"]),
    ]
    add_notebook(run, "# Bits\n\n| a |\n|---|\n| `b` |\n\n$\\frac{x}{2}$", "size = 1", outputs)
    page = page_of(run)
    assert "<h3>Bits</h3>" in page and "<td><code>b</code></td>" in page and "<mfrac>" in page
    assert re.search(r'<details class="source"><summary>Code</summary><pre>.*size', page)
    assert ">100% &lt;b&gt;</pre>" in page and ">ValueError: no</pre>" in page
    assert page.count("data:image/png") == 1
    assert page.index("100% &lt;") < page.index("data:image/png") < page.index("<th>GPU µs</th>")


def test_a_long_log_keeps_its_ends(run):
    add_notebook(run, outputs=[printed("".join(f"line {n}.\n" for n in range(1000)))])
    page = page_of(run)
    assert "line 0." in page and "line 999." in page and "800 more lines" in page
    assert "line 500." not in page


def test_code_is_coloured_after_its_names_are_hidden(run):
    add_notebook(run, source=r'import os; os.stat("C:\\Users\\jdoe\\net.onnx")', outputs=[])
    page = page_of(run)
    assert '<span class="kn">import</span>' in page and "jdoe" not in page


def test_a_notebook_can_neither_run_nor_fetch_anything(run):
    hostile = (
        f"{MARKUP}<style>body {{ display: none }}</style><iframe src='frame.html'></iframe>"
        "<a href='javascript:alert(1)' onclick='alert(1)' style='color: red'>kept</a></section>"
    )
    outputs = [displayed("text/html", hostile), displayed("application/javascript", "alert(1)")]
    add_notebook(run, f"![a chart](https://example.invalid/chart.png)\n\n{hostile}", "", [])
    add_notebook(run, source=MARKUP, outputs=outputs, chapter="02_tinyblock")
    body = page_of(run).split("<body>")[1]
    for trace in ("<script", "<style", "<iframe", "javascript:", "onclick", "example.invalid"):
        assert trace not in body
    assert body.count("<img") == 1 and body.count(">kept</a>") == 2 and "a chart" in body
    assert body.count("<section") == body.count("</section>")


@pytest.mark.parametrize("content", ["", '{"cells": [', "[]", '{"cells": [{"source": 3}]}'])
def test_a_damaged_notebook_costs_only_itself(run, content):
    (run / "08_precision.ipynb").write_text(content)
    page = page_of(run)
    assert "08_precision.ipynb is damaged" in page and page.count("data:image/png") == 1


def test_nothing_outside_the_folder_is_read(run, tmp_path):
    outside = copy_run(tmp_path / "outside")
    add_notebook(outside, "private words")
    (run / "08_precision.ipynb").symlink_to(outside / "08_precision.ipynb")
    (run / "plots/link.png").symlink_to(outside / PLOT)
    (run / "02_tinyblock.json").unlink()
    (run / "02_tinyblock.json").symlink_to(outside / "02_tinyblock.json")
    names = ["plots/link.png", f"../outside/{PLOT}", str(outside / PLOT)]
    with editing(run, "08_precision") as record:
        record["plots"] = [{"file": name, "description": "d"} for name in names]
    page = page_of(run)
    assert "private words" not in page and "data:image" not in page
    assert words(page).count("leads out of the run's folder") == 5


def test_a_plot_that_is_missing_or_cut_short_is_named(run):
    (run / PLOT).write_bytes((run / PLOT).read_bytes()[:2000])
    with editing(run) as record:
        record["plots"] = [{"file": name, "description": ""} for name in ("plots/gone.png", "\0")]
    page = page_of(run)
    assert f"{PLOT} is damaged" in page and "plots/gone.png is not in" in page
    assert "data:image" not in page


def test_the_report_never_takes_the_place_of_a_record(run):
    with pytest.raises(UsageError, match="name it \\*.html"):
        write_report(run, run / "02_tinyblock.json")


def test_a_stored_plot_is_much_smaller_and_looks_the_same(tmp_path):
    ramp = np.add.outer(np.arange(64.0), np.arange(64.0))
    bars = pd.DataFrame({"torch": [3, 40], "engine": [5, 22]})
    for figure in (labkit.plot_bars(bars, "Bars", "µs"), labkit.plot_images({"a": ramp}, "Ramp")):
        save_png(figure, tmp_path / "plot.png")
        figure.set_layout_engine("none")  # So that two drawings agree to the pixel.
        save_png(figure, tmp_path / "plot.png")
        full = io.BytesIO()
        figure.savefig(full, dpi=110, bbox_inches="tight")
        assert (tmp_path / "plot.png").stat().st_size < 0.65 * full.tell()
        small, exact = (
            np.asarray(Image.open(file).convert("RGB"), int)
            for file in (tmp_path / "plot.png", full)
        )
        assert np.abs(small - exact).max() <= 10 and small[0, 0].tolist() == [255, 255, 255]


def test_a_plot_that_a_notebook_draws_gets_the_shared_style_and_names_nobody(tmp_path):
    axes = Figure().subplots()
    axes.set_title("weights from /home/jdoe/resnet.pth")
    save_png(axes.figure, tmp_path / "plot.png")
    assert not axes.spines["top"].get_visible()
    assert axes.get_title() == "weights from ~/resnet.pth"


def test_chapters_of_any_name_are_ordered_by_number_and_can_be_reached(run):
    names = ["3_mine", "11_my-model", "12_my CNN #2", "100_größe"]
    record = json.loads((run / "02_tinyblock.json").read_bytes())
    for name in names:
        plots = [{"file": f"plots/{name}_a.png", "description": f"A plot of {name}."}]
        (run / plots[0]["file"]).write_bytes((run / PLOT).read_bytes())
        (run / f"{name}.json").write_text(json.dumps(record | {"chapter": name, "plots": plots}))
    page = page_of(run)
    titles = re.findall(r'<h2 id="\d[^" ]*">(.*?):', page)
    assert titles[2:4] == ["03 Silent traps", "3 Mine"]
    assert titles[-3:] == ["11 My-model", "12 My CNN #2", "100 Größe"]
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))
    assert all(f'alt="A plot of {name}."' in page for name in names)
    assert "4.41× Mine engine" in words(page) and "4.41× Größe engine" in words(page)
