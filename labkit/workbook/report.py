"""A run as one HTML file that opens offline. It needs only the run's JSON and plots."""

import base64
from functools import partial
from pathlib import Path

import jinja2

from labkit.board import Board
from labkit.errors import UsageError
from labkit.files import write_text
from labkit.workbook.pages import render
from labkit.workbook.record import load_run


def write_report(folder: Path, destination: Path | None = None) -> Path:
    records = load_run(folder)
    destination = destination or folder / "report.html"
    if destination.suffix not in (".html", ".htm"):
        raise UsageError(f"the report is an HTML file, so name it *.html, not {destination.name}")
    try:
        environment = dict(records[0].environment)
        name = environment.pop("board")
        facts = Board.from_dict(environment).summary()
        embed = partial(_embed, folder)
        page = render("report.html.j2", name=name, facts=facts, records=records, embed=embed)
    except (KeyError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise UsageError(f"a record in {folder} is incomplete or damaged ({error})") from error
    write_text(destination, page)
    return destination


def _embed(folder: Path, file: str) -> str | None:
    """A run may come from someone else, so nothing outside its plots folder is ever read."""
    path = (folder / file).resolve()
    if path.parent != folder.resolve() / "plots" or not path.is_file():
        return None
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
