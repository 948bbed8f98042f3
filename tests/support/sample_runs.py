"""Run folders for the tests of reports: real H200 records, trimmed, and ways to alter a copy."""

import base64
import html
import json
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from labkit.cli import main

# Frozen: every later release must open these files as they are.
SAMPLE = Path(__file__).parents[1] / "released" / "run"
# Another sound run of chapter 02, on the same board and stack.
EARLIER = SAMPLE.with_name("earlier_run")
PLOT = "plots/08_precision_cold_and_warm.png"
MARKUP = '<script>alert("x")</script><img src="missing.png">'


def copy_run(folder):
    return shutil.copytree(SAMPLE, folder)


@contextmanager
def editing(folder, chapter="02_tinyblock"):
    path = folder / f"{chapter}.json"
    record = json.loads(path.read_bytes())
    yield record
    path.write_text(json.dumps(record))


def rows(record, **wanted):
    found = [row for row in record["measurements"] if wanted.items() <= row.items()]
    assert found
    return found


def add_notebook(folder, markdown="# Title", source="size = 1", outputs=(), chapter="08_precision"):
    cells = [new_markdown_cell(markdown), new_code_cell(source, outputs=list(outputs))]
    nbformat.write(new_notebook(cells=cells), folder / f"{chapter}.ipynb")


def printed(text, name="stdout"):
    return new_output("stream", name=name, text=text)


def displayed(kind, content):
    if isinstance(content, bytes):
        content = base64.b64encode(content).decode()
    return new_output("display_data", {kind: content, "text/plain": "its plain text"})


def words(page):
    """A page's text, with one space wherever there were tags or white space."""
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page)).split())


def report_command(monkeypatch, capsys, *arguments):
    """The exit code and the output of `labkit report`."""
    monkeypatch.setattr(sys, "argv", ["labkit", "report", *map(str, arguments)])
    try:
        main()
    except SystemExit as stop:
        return stop.code, "".join(capsys.readouterr())
