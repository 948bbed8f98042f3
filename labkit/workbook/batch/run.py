"""labkit run: each chapter that is not yet finished in turn, into one run folder."""

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from labkit.base.files import DISK_FULL, cache_dir, partial_files
from labkit.base.machine.board import Board
from labkit.base.records.chapter import INTERRUPTED, UNFINISHED, Record
from labkit.base.records.stored import Row
from labkit.workbook.batch import preload, reads
from labkit.workbook.batch.catalogue import Notebook
from labkit.workbook.batch.execute import execute, from_home
from labkit.workbook.batch.interruption import Interruption
from labkit.workbook.batch.kernel import Kernel
from labkit.workbook.batch.resume import RunFolder
from labkit.workbook.batch.watchdog import Watchdog
from labkit.workbook.session import RUN_VARIABLE

_NO_ROOM = (*DISK_FULL, errno.EFBIG)
_LONGEST_WRITE = 3600  # Seconds. An older partial file in the cache has no writer any more.


@dataclass
class Batch:
    journal: RunFolder
    board: Board
    board_name: str
    timeout: int
    interruption: Interruption
    on_cell: Callable[[str, int, int], None]
    _started: dict[str, Kernel] = field(default_factory=dict, init=False)
    _held: ExitStack = field(default_factory=ExitStack, init=False)

    def run(self, chapters: list[Notebook], parameters: dict[str, Row]) -> list[Record]:
        """A failed chapter does not stop the others. A signal does, and a full disk raises."""
        records: list[Record] = []
        due = {chapter.name for chapter in chapters if not self.journal.finished(chapter.name)}
        with self._held:
            self._held.callback(_sweep, self.journal.folder)
            for index, chapter in enumerate(chapters):
                if record := self.journal.finished(chapter.name):
                    records.append(record)
                elif not self.interruption.signal:
                    later = [each for each in chapters[index + 1 :] if each.name in due]
                    self._start_early(later, parameters)
                    records.append(self._run_one(chapter, parameters[chapter.name]))
        return records

    def _start_early(self, due: list[Notebook], parameters: dict[str, Row]) -> None:
        roomy = preload.has_room_to_spare()
        for later in due[: 2 if roomy else 1]:
            if later.name not in self._started and preload.helps(later, self.board):
                given = parameters[later.name]
                cells = preload.early_cells(later) if roomy and not given else []
                with suppress(OSError):  # It is tried again in its own turn.
                    self._started[later.name] = self._start(later, given, early=cells)

    def _run_one(self, chapter: Notebook, given: Row) -> Record:
        started, folder = time.monotonic(), self.journal.folder
        environment = {"board": self.board_name, **self.board.as_dict()}
        record = Record.begin(chapter.name, environment, {**chapter.defaults, **given})
        path, read = folder / f"{chapter.name}.json", None
        try:
            # A report that stayed would speak of the attempt that is being replaced.
            (folder / "report.html").unlink(missing_ok=True)
            self.journal.clear(chapter.name)
            _sweep(folder)
            (folder / "plots").mkdir(exist_ok=True)
            record.save(folder)  # For a kernel that dies before it can write anything.
            try:
                failure, read = self._execute(chapter, given)
            finally:
                record = Record.load(path)
        except OSError as error:
            failure = f"it could not be saved: {error}"
        # A chapter may also have taken the lack of room for a reason to leave a step out.
        said = (failure or record.note()).replace(f"{folder.absolute()}/", "")
        no_room = next((number for number in _NO_ROOM if os.strerror(number) in said), None)
        if no_room == errno.EFBIG:
            said += ". Raise the limit on a file's size (ulimit -f), and resume."
        if failure or no_room:
            record.status = "failed"
            record.error = INTERRUPTED if self.interruption.signal else said
        elif record.error == UNFINISHED:
            record.error = "the notebook ended without calling finish()"
        record.seconds = round(time.monotonic() - started, 1)
        try:
            record.save(folder)
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            record.status, record.error = "failed", record.error or str(error)
        if no_room in DISK_FULL:
            raise OSError(no_room, f"{chapter.name}: {said}")
        if record.status != "failed":
            self.journal.mark_finished(chapter.name, read)
        return record

    def _start(self, chapter: Notebook, given: Row, early: list[str] | None = None) -> Kernel:
        """With `early`, even if it has no cells, the kernel loads the libraries while it waits."""
        watchdog = self._held.enter_context(Watchdog())
        work = watchdog.scratch / "work"
        work.mkdir()
        run = {
            "chapter": chapter.name,
            "folder": str(self.journal.folder.absolute()),
            "work": str(work),
            "board": self.board.as_dict(),
            "board_name": self.board_name,
            "from_home": list(from_home(given)),
            "early": early,
        }
        return Kernel({RUN_VARIABLE: json.dumps(run)}, watchdog, early is not None)

    def _execute(self, chapter: Notebook, given: Row) -> tuple[str | None, str | None]:
        """Why it stopped early, if it did, and otherwise the key to the files that it read."""
        kernel = self._started.pop(chapter.name, None) or self._start(chapter, given)
        self.interruption.stop_work = kernel.watchdog.kill_now

        def on_cell(index: int, count: int) -> None:
            if self.interruption.signal:  # It came before there was a kernel to kill.
                kernel.watchdog.kill_now()
            self.on_cell(chapter.name, index, count)

        saved = self.journal.folder.absolute() / chapter.path.name
        with kernel.watchdog:
            failure = execute(
                chapter.content, saved, given, kernel=kernel, timeout=self.timeout, on_cell=on_cell
            )
            if failure is None:
                return None, reads.remember(kernel.reads_log, chapter.code, self.journal.folder)
            written = list(reads.logged(kernel.reads_log, "wrote"))
            if written and failure.endswith(tuple(map(os.strerror, _NO_ROOM))):  # It names no file.
                failure += f", after opening {written[-1].name} to write"
            return failure, None


def _sweep(folder: Path) -> None:
    """Remove what killed processes were writing. Another run may be writing in the cache."""
    for path in [*partial_files(folder), *partial_files(folder / "plots")]:
        path.unlink()
    for shelf in [cache_dir() / "engines", *cache_dir().glob("kernels/**")]:
        for path in partial_files(shelf):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _LONGEST_WRITE:
                    path.unlink()
