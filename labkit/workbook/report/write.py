"""One run, or several side by side, as one HTML file that opens offline."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from labkit.base.files import read_data, user_path, write_text
from labkit.base.records import environment as stack
from labkit.base.records.check import FORMAT
from labkit.base.records.measurements import measurements_of
from labkit.base.records.runs import Run, read_runs
from labkit.base.records.stored import Row, inside, reading
from labkit.errors import UsageError
from labkit.workbook.report import highlights
from labkit.workbook.report.comparison import RunComparison
from labkit.workbook.report.notebook_view import chapter_blocks
from labkit.workbook.report.pages import link, render

# What the templates ask of a run.
_ASKED: dict[str, Any] = {"highlights": highlights, "stack": stack, "read_data": read_data}
_ASKED |= {"title": highlights.title, "measurements_of": measurements_of}


def write_report(folder: Path, destination: Path | None = None) -> Path:
    """It needs only the run's JSON, and adds the plots and notebooks that the folder has."""
    (run,) = read_runs(folder)
    destination = user_path(destination or run.folder / "report.html")

    def page_of(check: Row) -> str | None:
        try:
            return link(inside(run.folder, check.get("page") or ""), destination.parent)
        except UsageError:
            return None

    blocks = {name: chapter_blocks(run.folder, record) for name, record in run.records.items()}
    statuses = {chapter: run.status(chapter) for chapter in run.chapters}
    context = {"run": run, "page_of": page_of, "blocks": blocks, "statuses": statuses}
    return _write(destination, "report.html.j2", [run], **context)


def write_comparison(comparison: RunComparison, destination: Path | None = None) -> Path:
    """By default in the current folder, since it belongs to none of the runs."""
    runs = comparison.runs
    return _write(
        user_path(destination or "comparison.html"),
        "comparison.html.j2",
        runs,
        comparison=comparison,
        changed=stack.differences([stack.facts(run.environment) for run in runs]),
        finer=stack.differences([stack.finer_facts(run.environment) for run in runs]),
        headlines=[highlights.headlines(run) for run in runs],
    )


def _write(destination: Path, template: str, runs: Sequence[Run], **context: Any) -> Path:
    if destination.suffix not in (".html", ".htm") or destination.is_dir():
        raise UsageError(f"the report is an HTML file, so name it *.html, not {destination.name}")
    checks = [check for run in runs for check in _checks_in(run)]
    records = [record for run in runs for record in run.records.values()]
    typed = [str(value) for record in records for value in record.parameters.values()]
    write_text(destination, render(template, about=checks, typed=typed, **_ASKED, **context))
    return destination


def _checks_in(run: Run) -> Iterator[Row]:
    """A record has only the last stage's metrics, but its notebook shows each stage's samples."""
    for check in (check for record in run.records.values() for check in record.checks):
        yield check
        if check.get("page") and not check.get("sample_numbers"):
            name = f"{Path(check['page']).parent}/check.json"
            with suppress(UsageError), reading(inside(run.folder, name), FORMAT, "") as whole:
                yield {"findings": [], "metrics": list(map(dict, whole["metrics"]))}
