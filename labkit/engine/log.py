"""TensorRT explains a failure only in its log, so labkit keeps the log to quote it."""

import itertools
import logging
from collections import deque
from typing import Any

_python_log = logging.getLogger("labkit.tensorrt")
_python_log.addHandler(logging.NullHandler())


class Log:
    """Recent warnings and errors. Take a `mark()` before a call, and read what came after it."""

    def __init__(self, trt: Any) -> None:
        self._entries: deque[tuple[int, int, str]] = deque(maxlen=4096)
        self._counter = itertools.count()
        severity = trt.ILogger.Severity
        levels = {
            severity.INTERNAL_ERROR: logging.ERROR,
            severity.ERROR: logging.ERROR,
            severity.WARNING: logging.WARNING,
        }

        def log(_: Any, reported: Any, message: str) -> None:
            level = levels.get(reported, logging.DEBUG)
            _python_log.log(level, "%s", message)
            if level >= logging.WARNING:
                self._entries.append((self.mark(), level, message.strip()))

        # TensorRT keeps the first logger that it is given for the whole process, so there is one.
        self.logger = type("Logger", (trt.ILogger,), {"log": log})()

    def mark(self) -> int:
        return next(self._counter)

    def errors(self, since: int) -> list[str]:
        # catchCudaError lines trail a real error, and blame CUDA even when there is no GPU.
        errors = self._since(since, logging.ERROR)
        return [error for error in errors if "catchCudaError" not in error] or errors

    def warnings(self, since: int) -> list[str]:
        return list(dict.fromkeys(self._since(since, logging.WARNING)))

    def first_error(self, since: int) -> str:
        return next(iter(self.errors(since)), "TensorRT logged no reason")

    def last_error(self, since: int) -> str:
        return next(reversed(self.errors(since)), "TensorRT logged no reason")

    def _since(self, mark: int, level: int) -> list[str]:
        return [text for at, kind, text in list(self._entries) if at > mark and kind == level]
