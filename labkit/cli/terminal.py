"""What the labkit command shows while it works, and when it is done."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import shorten

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from labkit.base.records.chapter import Record
from labkit.base.records.check_rows import as_lines
from labkit.base.records.operators import operator_lines
from labkit.base.redaction import hide
from labkit.workbook.report.highlights import faults, summarise

_COLOURS = {"passed": "green", "partial": "yellow", "failed": "red"}
_COLOURS |= dict.fromkeys(("repaired", "hybrid"), "yellow")


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which brackets and colons in a message stay as they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(line: str, *, err: bool = False) -> None:
    """A run or a log may come from someone else, and its text must not steer the terminal."""
    click.echo(printable(hide(line)), err=err)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int, str], None]]:
    """A bar for each name on a terminal, and in a log a line whenever one starts on something."""
    console, tasks, said = plain_console(stderr=True), {}, set()
    title = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), title)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def show(name: str, done: int, count: int, doing: str) -> None:
            if name not in tasks:
                tasks[name] = bars.add_task("", total=count)
            bars.update(tasks[name], completed=done, description=printable(f"{name} {doing}"))
            if doing and not console.is_terminal and (name, doing) not in said:
                said.add((name, doing))
                say(f"{name}: running {doing}", err=True)

        yield show


def print_verdicts(records: Sequence[Record]) -> None:
    console = plain_console()
    for record in records:
        for fix in dict.fromkeys(problem["fix"] for problem in record.problems):
            for problem in (problem for problem in record.problems if problem["fix"] == fix):
                say(f"{problem['severity']}: {problem['message']}")
            say(f"  fix: {fix}")
        for warning in record.warnings:
            say(f"warning: {record.chapter}: {warning}")
        for fault in faults(record):
            say(f"found: {record.chapter}: {fault.subject} {fault.outcome}")
        if record.parameters.get("operators"):
            for line in operator_lines(record.operators, record.not_tested):
                say(line)
        if record.operators:
            counts, found = summarise(record.operators)
            say(f"operators: {record.chapter}: {counts} {found}".rstrip())
        for check in record.checks:
            verdict, *findings = as_lines(check)
            for line in (f"check: {record.chapter}: {verdict}", *findings):
                say(line)
        error = record.error or ""
        for problem in record.problems:  # Those have been shown, with their fixes.
            error = error.replace(problem["message"], "").strip()
        for line in f"error: {record.chapter}: {error}".splitlines() if error else ():
            say(line)
    names = ("Chapter", "Status", "Verdicts", "Time")
    columns = (Column(name, no_wrap=name != "Verdicts") for name in names)
    table, reasons = Table(*columns, box=None, pad_edge=False), defaultdict(list)
    for record in records:
        status, verdicts = Text(record.status, _COLOURS[record.status]), Text(record.verdicts())
        if model := record.model_verdict():
            said = Text(f"model {model[1]}", _COLOURS[model[0]])
            verdicts = Text("; ").join(filter(None, (said, verdicts)))
        table.add_row(printable(record.chapter), status, verdicts, f"{record.seconds or 0:.0f} s")
        if not record.error and (note := shorten(record.note(), 60, placeholder=" …")):
            reasons[note].append(record.chapter.partition("_")[0])
    console.print()
    console.print(table)
    for note, chapters in reasons.items():
        say(f"Steps not run in {', '.join(chapters)}: {note}")


def printable(text: str) -> str:
    """Control codes spelled out, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
