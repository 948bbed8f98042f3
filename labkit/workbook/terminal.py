"""What labkit run shows while it works, and when it is done."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from labkit.workbook.record import Record

_COLOURS = {"passed": "green", "partial": "yellow", "failed": "red"}


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which brackets and colons in a message stay as they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def cell_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each chapter on a terminal, and a line for each in a log."""
    console = plain_console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    tasks: dict[str, TaskID] = {}
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def on_cell(chapter: str, index: int, count: int) -> None:
            if chapter not in tasks:
                for earlier in tasks.values():
                    bars.stop_task(earlier)
                tasks[chapter] = bars.add_task(chapter, total=count)
                if not console.is_terminal:
                    console.print(f"running {chapter} ({count} cells)")
            bars.update(tasks[chapter], completed=index + 1)

        yield on_cell


def print_verdicts(records: Sequence[Record]) -> None:
    console = plain_console()
    for record in records:
        for problem in record.problems:
            console.print(f"{problem['severity']}: {problem['message']}", soft_wrap=True)
            console.print(f"  fix: {problem['fix']}", soft_wrap=True)
        for warning in record.warnings:
            console.print(f"warning: {record.chapter}: {warning}", soft_wrap=True)
        if record.error and not record.problems:
            console.print(f"error: {record.chapter}: {record.error}", soft_wrap=True)
    table = Table(
        "Chapter", "Status", "Published claims", "Time", "Not run for", box=None, pad_edge=False
    )
    for record in records:
        table.add_row(
            Text(record.chapter),
            Text(record.status, _COLOURS[record.status]),
            Text(record.verdicts()),
            Text(f"{record.seconds:.0f} s"),
            Text("" if record.error else record.note()[:60]),
        )
    console.print()
    console.print(table)
