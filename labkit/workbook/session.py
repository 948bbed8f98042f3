"""A chapter's life in its kernel: what it shows, and when it saves.

A cell that runs again first loses what it recorded before, as it loses its output.
"""

import html
import json
import os
import tempfile
import time
import traceback
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython

from labkit.base.files import user_path
from labkit.base.machine.board import Board, describe_board
from labkit.base.records.chapter import CHAPTER_NAME, UNJUDGED, Record, new_run_folder
from labkit.base.records.check_rows import as_lines
from labkit.base.records.stored import Row
from labkit.errors import UsageError
from labkit.workbook.report.pages import CHECK_METADATA, EMPTY_TABLE, link, render

# How `labkit run` tells a kernel the run's folder and what it already knows of the board.
RUN_VARIABLE = "LABKIT_RUN"
_in_this_kernel: dict[str, "Session"] = {}
_PLAIN = (str, int, float, list, tuple, dict, Path, type(None))


class CellError(UsageError):
    """A mistake in the cell itself, which a traceback through labkit would only bury."""

    def _render_traceback_(self) -> list[str]:
        return [f"labkit: {self}"]


@dataclass(frozen=True)
class ShownCheck:
    """`index` is the row's place in the record. `home` is the notebook's folder, if it is known."""

    row: Row
    index: int
    page: Path
    home: Path | None

    def __repr__(self) -> str:
        return "\n".join([*as_lines(self.row), f"Page: {self.page}"])

    def _repr_mimebundle_(self, **_: object) -> tuple[Row, Row]:
        # A kernel starts in its notebook's folder, which is where JupyterLab's links lead from.
        home = self.home or Path(getattr(get_ipython(), "starting_dir", "."))
        markup = render("check_in_notebook.html.j2", check=self.row, page=link(self.page, home))
        return {"text/html": markup}, {CHECK_METADATA: self.index}


def set_up_tables() -> None:
    """No cell is cut short, and a table without rows reads as its `attrs["empty"]`."""
    pd.set_option("display.max_colwidth", None)
    if formatters := getattr(get_ipython(), "display_formatter", None):
        formatters.mimebundle_formatter.for_type(pd.DataFrame, _sentence_if_empty)


def _sentence_if_empty(table: pd.DataFrame) -> Row | None:
    sentence = table.attrs.get("empty", EMPTY_TABLE)
    shown = {"text/plain": sentence, "text/html": f"<p>{html.escape(sentence)}</p>"}
    return None if len(table) else shown


class Session:
    waiting = False
    """Whether the kernel is ahead of its chapter's turn, when the run's folder is not its own."""

    def __init__(self, name: str, parameters: Row) -> None:
        self.started, self.parameters = time.monotonic(), deepcopy(parameters)
        shell = get_ipython()
        self._namespace = shell.user_ns if shell else {}
        # Also the variables in the call, since it may pass a parameter under another name.
        stack = traceback.walk_stack(None)
        calls = [frame.f_code for frame, _ in stack if frame.f_globals is self._namespace]
        self._begun = self._values({*parameters, *(n for call in calls for n in call.co_names)})
        self._change: str | None = None
        run = json.loads(os.environ.get(RUN_VARIABLE, "null"))
        self.batch = bool(run)
        if run:
            # A path is recorded as it was given, with ~ for the home folder.
            typed = {str(user_path(text)): text for text in run["from_home"]}
            parameters = {k: typed.get(str(v), v) for k, v in parameters.items()}
            self.board, self.folder = Board.from_dict(run["board"]), Path(run["folder"])
            self.work, board_name = Path(run["work"]), run["board_name"]
        else:
            self.board = describe_board()
            self.folder, board_name = new_run_folder(self.board.name), self.board.name
            self._scratch = tempfile.TemporaryDirectory(prefix="labkit-")
            self.work = Path(self._scratch.name)
        environment = {"board": board_name, **self.board.as_dict()}
        self.record = Record.begin(name, environment, deepcopy(parameters))
        if run:  # A copy that still gives its original's name has that one's claims.
            self.record.chapter = run["chapter"]
        self._cell: str | None = None
        self._forgot = False
        self._written: dict[str | None, list[Row]] = {}

    def save(self) -> None:
        self.refuse_if_changed()
        if self.record.seconds is not None:  # It has finished, and the status follows any change.
            self.record.settle()
        if not self.waiting:
            self.record.save(self.folder)

    def put(self, rows: list[Row], new: Row, ignoring: Sequence[str]) -> None:
        """Add the row, in place of any that differs from it only in the `ignoring` keys."""

        def identity(row: Row) -> Row:
            return {key: value for key, value in row.items() if key not in ignoring}

        own, name = identity(new), new.get("name")
        if self._cell:
            self._written.setdefault(self._cell, []).append(new)
        for index, row in enumerate(rows):
            if row.get("name") == name and identity(row) == own:
                rows[index] = new
                return
        rows.append(new)

    def begin_cell(self, info: Any) -> None:
        """JupyterLab names the cell that it runs. papermill does not, and runs each only once."""
        self._cell = getattr(info, "cell_id", None)
        self._forgot = self._cell in self._written
        self._forget(self._cell)

    def end_cell(self, _: Any) -> None:
        if not self.change() and self._forgot:
            self.save()

    def change(self) -> str | None:
        """A parameter's first change. It stands even if undone, as cells may have run since."""
        if self._cell and not self._change:
            for name, value in self._values(self._begun).items():
                if value != self._begun[name]:
                    self._change = f"{name} has changed from {self._begun[name]} to {value}"
        return self._change

    def refuse_if_changed(self) -> None:
        if change := self.change():
            raise CellError(
                f"{change} since this chapter's record was begun. Run again from the cell that "
                "calls labkit.Chapter. That starts a new record, and keeps the earlier one. If a "
                "later cell only reuses the name, rename it there."
            )

    def _values(self, names: Iterable[str]) -> dict[str, str]:
        values = {name: self._namespace.get(name, ...) for name in sorted(names)}
        return {name: repr(value) for name, value in values.items() if isinstance(value, _PLAIN)}

    def _forget(self, cell: str | None) -> None:
        record, stale = self.record, self._written.pop(cell, [])
        ids = {id(row) for row in stale}  # A row that another has since replaced is not found.
        lists = (record.measurements, record.not_run, record.plots, record.checks, record.operators)
        for rows in lists:
            rows[:] = [row for row in rows if id(row) not in ids]
        record.claims[:] = [row | UNJUDGED if id(row) in ids else row for row in record.claims]


def _storable(name: str, value: Any) -> Any:
    """The value as its record will hold it, with paths as text."""
    try:
        return json.loads(json.dumps(value, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError):
        raise CellError(
            f"parameter {name} ({type(value).__name__}) cannot be recorded. Give text, a path, "
            "a finite number, or a list or dict of them."
        ) from None


def open_session(name: str, parameters: Row) -> Session:
    """A new one, unless this kernel has already begun the chapter with these parameters."""
    if not CHAPTER_NAME.fullmatch(name):
        raise CellError(f"a chapter is named like 02_tinyblock, not {name!r}")
    parameters = {key: _storable(key, value) for key, value in parameters.items()}
    shell, earlier = get_ipython(), _in_this_kernel.get(name)
    if earlier and earlier.parameters == parameters and not earlier.change():
        return earlier
    session = Session(name, parameters)
    if shell is not None:
        # Only the newest listens: a record that has been left behind stays as it is.
        for other in _in_this_kernel.values():
            shell.events.unregister("pre_run_cell", other.begin_cell)
            shell.events.unregister("post_run_cell", other.end_cell)
        _in_this_kernel.clear()
        _in_this_kernel[name] = session
        shell.events.register("pre_run_cell", session.begin_cell)
        shell.events.register("post_run_cell", session.end_cell)
    return session
