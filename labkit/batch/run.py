"""labkit run: each chapter that is not yet finished in turn, into one run folder."""

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from labkit.batch.catalogue import Notebook
from labkit.batch.execute import execute
from labkit.batch.interruption import Interruption
from labkit.batch.resume import RunFolder
from labkit.batch.watchdog import Watchdog
from labkit.files import cache_dir, partial_files
from labkit.machine.board import Board
from labkit.records.chapter import INTERRUPTED, UNFINISHED, Record
from labkit.records.stored import Row
from labkit.workbook.session import RUN_VARIABLE

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_WRITE = 3600  # Seconds. An older partial file in the cache has no writer any more.


@dataclass
class Batch:
    journal: RunFolder
    board: Board
    board_name: str
    timeout: int
    interruption: Interruption
    on_cell: Callable[[str, int, int], None]

    def run(self, chapters: list[Notebook], parameters: dict[str, Row]) -> list[Record]:
        """A failed chapter does not stop the others. A signal does, and a full disk raises."""
        records: list[Record] = []
        try:
            for chapter in chapters:
                if record := self.journal.finished(chapter.name):
                    records.append(record)
                elif not self.interruption.signal:
                    records.append(self._run_one(chapter, parameters[chapter.name]))
        finally:
            _sweep(self.journal.folder)
        return records

    def _run_one(self, chapter: Notebook, given: Row) -> Record:
        started, folder = time.monotonic(), self.journal.folder
        environment = {"board": self.board_name, **self.board.as_dict()}
        blank = Record.begin(chapter.name, environment, {**chapter.defaults, **given})
        # A report that stayed would speak of the attempt that is being replaced.
        (folder / "report.html").unlink(missing_ok=True)
        self.journal.clear(chapter.name)
        _sweep(folder)
        (folder / "plots").mkdir(exist_ok=True)
        blank.save(folder)  # For a kernel that dies before it can write anything.

        try:
            failure = self._execute(chapter, given)
        except OSError as error:  # papermill's own copy of the notebook, or the one in the folder.
            if error.errno not in NO_ROOM:
                raise
            failure = f"the notebook could not be saved: {os.strerror(error.errno)}"
        record = Record.load(folder / f"{chapter.name}.json")
        # A chapter may also have taken the full disk for a reason to leave a step out.
        said = failure or record.note()
        no_room = next((number for number in NO_ROOM if os.strerror(number) in said), None)
        if failure or no_room:
            record.status = "failed"
            record.error = INTERRUPTED if self.interruption.signal else said
        elif record.error == UNFINISHED:
            record.error = "the notebook ended without calling finish()"
        record.seconds = round(time.monotonic() - started, 1)
        record.save(folder)
        if no_room:
            raise OSError(no_room, f"{os.strerror(no_room)}, in {chapter.name}")
        if record.status != "failed":
            self.journal.mark_finished(chapter.name)
        return record

    def _execute(self, chapter: Notebook, given: Row) -> str | None:
        with Watchdog() as watchdog:

            def on_cell(index: int, count: int) -> None:
                if self.interruption.signal:  # It came before there was a kernel to kill.
                    watchdog.kill_now()
                self.on_cell(chapter.name, index, count)

            self.interruption.stop_work = watchdog.kill_now
            (work := watchdog.scratch / "work").mkdir()
            run = {
                "chapter": chapter.name,
                "folder": str(self.journal.folder.absolute()),
                "work": str(work),
                "board": self.board.as_dict(),
                "board_name": self.board_name,
            }
            return execute(
                chapter.path,
                self.journal.folder / chapter.path.name,
                given,
                variables={RUN_VARIABLE: json.dumps(run), **watchdog.variables},
                scratch=watchdog.scratch,
                timeout=self.timeout,
                on_cell=on_cell,
            )


def _sweep(folder: Path) -> None:
    """Remove what killed processes were writing. Another run may be writing in the cache."""
    for path in [*partial_files(folder), *partial_files(folder / "plots")]:
        path.unlink()
    for shelf in [cache_dir() / "engines", *cache_dir().glob("kernels/**")]:
        for path in partial_files(shelf):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _LONGEST_WRITE:
                    path.unlink()
