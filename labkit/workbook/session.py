"""A chapter's state in one kernel: where it writes, and which cell or step wrote each row.

A cell that runs again first loses what it recorded before, as it loses its output.
"""

import json
import os
import tempfile
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from labkit.errors import UsageError
from labkit.machine.board import Board, describe_board
from labkit.records.chapter import CHAPTER_NAME, UNJUDGED, Record, new_run_folder
from labkit.records.stored import Row

# How `labkit run` tells a kernel the run's folder and what it already knows of the board.
RUN_VARIABLE = "LABKIT_RUN"
_in_this_kernel: dict[str, "Session"] = {}


class Session:
    def __init__(self, name: str, parameters: Row) -> None:
        self.started = time.monotonic()
        run = json.loads(os.environ.get(RUN_VARIABLE, "null"))
        self.batch = bool(run)
        if run:
            if name != run["chapter"]:
                raise UsageError(f"the notebook {run['chapter']} calls its chapter {name!r}")
            self.board, self.folder = Board.from_dict(run["board"]), Path(run["folder"])
            self.work, board_name = Path(run["work"]), run["board_name"]
        else:
            self.board = describe_board()
            self.folder, board_name = new_run_folder(self.board.name), self.board.name
            self._scratch = tempfile.TemporaryDirectory(prefix="labkit-")
            self.work = Path(self._scratch.name)
        environment = {"board": board_name, **self.board.as_dict()}
        self.record = Record.begin(name, environment, deepcopy(parameters))
        self._cell: str | None = None
        self._step: Hashable = None
        self._written: dict[Hashable, list[Row]] = {}

    def save(self) -> None:
        if self.record.seconds is not None:  # It has finished, and the status follows any change.
            self.record.settle()
        self.record.save(self.folder)

    def put(self, rows: list[Row], new: Row, ignoring: Sequence[str]) -> None:
        """Add the row, in place of any that differs from it only in the `ignoring` keys."""

        def identity(row: Row) -> Row:
            return {key: value for key, value in row.items() if key not in ignoring}

        for writer in filter(None, (self._cell, self._step)):
            self._written.setdefault(writer, []).append(new)
        for index, row in enumerate(rows):
            if identity(row) == identity(new):
                rows[index] = new
                return
        rows.append(new)

    @contextmanager
    def step(self, name: str, labels: Row) -> Iterator[None]:
        """The rows put inside the block take the place of all that this step put before."""
        self._step = (name, repr(sorted(labels.items())))
        self._forget(self._step)
        try:
            yield
        finally:
            self._step = None

    def begin_cell(self, info: Any) -> None:
        """JupyterLab names the cell that it runs. papermill does not, and runs each only once."""
        self._cell = getattr(info, "cell_id", None)
        if self._cell in self._written:
            self._forget(self._cell)
            self.save()

    def _forget(self, writer: Hashable) -> None:
        record, stale = self.record, self._written.pop(writer, [])
        ids = {id(row) for row in stale}  # A row that another has since replaced is not found.
        for rows in (record.measurements, record.not_run, record.plots):
            rows[:] = [row for row in rows if id(row) not in ids]
        record.claims[:] = [row | UNJUDGED if id(row) in ids else row for row in record.claims]


def open_session(name: str, parameters: Row) -> Session:
    """A new one, unless this kernel has already begun the chapter with these parameters."""
    if not CHAPTER_NAME.fullmatch(name):
        raise UsageError(f"a chapter is named like 02_tinyblock, not {name!r}")
    shell, earlier = get_ipython(), _in_this_kernel.get(name)
    if earlier and earlier.record.parameters == parameters:
        return earlier
    session = Session(name, parameters)
    if shell is not None:
        # Only the newest listens: a record that has been left behind stays as it is.
        for other in _in_this_kernel.values():
            shell.events.unregister("pre_run_cell", other.begin_cell)
        _in_this_kernel.clear()
        _in_this_kernel[name] = session
        shell.events.register("pre_run_cell", session.begin_cell)
    return session
