"""labkit run: every chapter in turn, into one new run folder."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from labkit.board import Board
from labkit.errors import UsageError
from labkit.workbook.catalogue import Notebook
from labkit.workbook.chapter import RUN_VARIABLE
from labkit.workbook.kernel import INTERRUPTED, execute
from labkit.workbook.record import UNFINISHED, Record


def claim_folder(folder: Path) -> Path:
    """Take an absent or empty folder for a run. Of two runs that try at once, one gets it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / "plots").mkdir()
            return folder
    except FileExistsError:
        pass
    raise UsageError(f"{folder} is in use, and a run never overwrites. Give a new or empty folder.")


def run_chapters(
    chapters: Sequence[Notebook],
    parameters: Mapping[str, dict[str, Any]],
    folder: Path,
    board: Board,
    *,
    board_name: str,
    timeout: int,
    on_cell: Callable[[str, int, int], None],
) -> list[Record]:
    """A failed chapter does not stop the others. Ctrl-C does, and leaves the later ones out."""
    records = []
    for chapter in chapters:
        started, given = time.monotonic(), parameters[chapter.name]
        environment = {"board": board_name, **board.as_dict()}
        # Written first, for a kernel that dies before it can write anything.
        Record.begin(chapter.name, environment, {**chapter.defaults, **given}).save(folder)
        with tempfile.TemporaryDirectory(prefix="labkit-") as work:
            run = {
                "chapter": chapter.name,
                "folder": str(folder.absolute()),
                "work": work,
                "board": board.as_dict(),
                "board_name": board_name,
            }
            failure = execute(
                chapter.path,
                folder / chapter.path.name,
                given,
                variables={RUN_VARIABLE: json.dumps(run)},
                cwd=Path(work),
                timeout=timeout,
                on_cell=partial(on_cell, chapter.name),
            )
        record = Record.load(folder / f"{chapter.name}.json")
        if failure:
            record.status, record.error = "failed", failure
        elif record.error == UNFINISHED:
            record.error = "the notebook ended without calling finish()"
        record.seconds = round(time.monotonic() - started, 1)
        record.save(folder)
        records.append(record)
        if failure == INTERRUPTED:
            break
    return records
