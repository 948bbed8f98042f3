"""Telling work that is slow from work that is stuck. A time limit counts from the last beat.

Each process that waits has a file, whose modification time is that of the last sign of progress.
Child processes inherit the names of all these files, so one build step reaches every waiter.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

_VARIABLE = "LABKIT_HEARTBEATS"


def beat(quiet_for: float = 0) -> None:
    """There is progress, and the next sign of it may take this many seconds more than usual."""
    for file in os.environ.get(_VARIABLE, "").splitlines():
        with suppress(OSError):  # Whoever was waiting has gone.
            os.utime(file, (0, time.monotonic() + quiet_for))


class Heartbeat:
    """The waiting side. Start the work with `variables` in its environment."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "heartbeat"
        self.variables = {_VARIABLE: f"{self._file}\n{os.environ.get(_VARIABLE, '')}"}
        self._file.touch()
        self.restart()

    def restart(self) -> None:
        os.utime(self._file, (0, time.monotonic()))

    def silent_for(self) -> float:
        return time.monotonic() - self._file.stat().st_mtime
