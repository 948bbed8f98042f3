"""A second process for the native libraries, so that an abort in one of them is only an answer."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from labkit.errors import LabkitError, RunError, summary
from labkit.probe import child_environment

Result = TypeVar("Result")
PATIENCE_SECONDS = 3600


class CrashError(RunError):
    """The process died or hung."""


class Worker:
    """Runs functions by name. The process starts when it is needed, and again after a crash."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """labkit's own errors come back as they are, and any other as a `RunError`."""
        process, line = self._running = self._running or self._start()
        try:
            line.send(sys.path)
            line.send((function, arguments))
            if not line.poll(PATIENCE_SECONDS):
                raise CrashError(f"gave no answer in {PATIENCE_SECONDS} s")
            result, error = line.recv()
        except (EOFError, ConnectionError):
            code = process.wait()
            self.stop()
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise CrashError(f"took its process down ({ending}){self._last_words()}") from None
        except BaseException:
            self.stop()
            raise
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        if self._running:
            process, line = self._running
            process.kill()
            process.wait()
            line.close()
        self._running = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        program = f"import {__name__} as worker; worker.serve({theirs.fileno()}, {os.getpid()})"
        with self._log.open("wb") as log, theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=self._log.parent,
                env=child_environment() | {"TMPDIR": str(self._log.parent)},
            )
        return process, ours

    def _last_words(self) -> str:
        lines = self._log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return f", saying: {lines[-1].strip()[:300]}" if lines else ""


def serve(descriptor: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and then stops this.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    line = Connection(descriptor)
    while True:
        sys.path += [entry for entry in line.recv() if entry not in sys.path]
        question = line.recv_bytes()
        try:
            function, arguments = pickle.loads(question)
            line.send((function(*arguments), None))
        except Exception as error:
            ours = isinstance(error, LabkitError | OSError)
            line.send((None, error if ours else RunError(summary(error))))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
