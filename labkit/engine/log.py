"""TensorRT explains a failure only in its log, so labkit keeps the log to quote it."""

import itertools
import logging
from collections import deque
from typing import Any

_python_log = logging.getLogger("labkit.tensorrt")
_python_log.addHandler(logging.NullHandler())
_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}
# TensorRT keeps the first logger that it is given for the whole process, so there is one log.
_entries: deque[tuple[int, int, str]] = deque(maxlen=4096)
_counter = itertools.count()


def new_logger(trt: Any) -> Any:
    def log(_: Any, severity: Any, message: str) -> None:
        level = _LEVELS.get(severity.name, logging.DEBUG)
        _python_log.log(level, "%s", message)
        if level >= logging.WARNING:
            _entries.append((next(_counter), level, message.strip()))

    return type("Logger", (trt.ILogger,), {"log": log})()


class Log:
    """The warnings and errors from now on. Make one before a call, and read it afterwards."""

    def __init__(self) -> None:
        self._start = next(_counter)

    def first_error(self) -> str:
        return self._errors()[0]

    def last_error(self) -> str:
        return self._errors()[-1]

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._at(logging.WARNING)))

    def _errors(self) -> list[str]:
        errors = self._at(logging.ERROR) or ["TensorRT logged no reason"]
        # catchCudaError lines trail a real error, and blame CUDA even when there is no GPU.
        return [error for error in errors if "catchCudaError" not in error] or errors

    def _at(self, level: int) -> list[str]:
        return [text for at, kind, text in list(_entries) if at > self._start and kind == level]
