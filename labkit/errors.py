"""labkit's errors and warnings. Each message names the cause and, where there is one, the fix."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def _message_alone(error: Exception) -> list[str]:
    """What a notebook shows in place of a traceback, whose frames would explain nothing."""
    return f"{type(error).__name__}: {error}".splitlines()


class LabkitError(Exception):
    """Base of every error that labkit raises on purpose."""


class UsageError(LabkitError, ValueError):
    """An argument, a tensor or a file cannot be used as given."""

    _render_traceback_ = _message_alone


class NoRangeError(UsageError):
    """A profile lacks the `input`, which is dynamic or holds sizes."""

    input = ""


class UnavailableError(LabkitError):
    """This machine lacks something that the call needs, such as a GPU or TensorRT."""

    _render_traceback_ = _message_alone


class ExportError(LabkitError):
    """The model could not be exported faithfully.

    Where they are known, `module` is the path of the module at fault, which is "" for the model
    itself, `source` is its line, and `log` is a file with the exporter's own output.
    """

    _render_traceback_ = _message_alone
    log: Path | None = None
    lost: tuple[str, ...] = ()
    """The inputs on which no output depends, if that is the cause."""

    def __init__(self, message: str, module: str | None = None, source: str | None = None) -> None:
        super().__init__(message)
        self.module, self.source = module, source


class PrecisionError(LabkitError):
    """The precision that was asked for cannot be honoured."""

    _render_traceback_ = _message_alone


class RewriteError(LabkitError):
    """A graph cannot be rewritten or split without changing what it computes."""


class BuildError(LabkitError):
    """TensorRT refused the graph. `node` names the ONNX node, where TensorRT points to one."""

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


class ParseError(BuildError):
    """The parser's first refusal. `refusals` has all that it reported."""

    refusals: Sequence[BuildError] = ()


class CompileError(LabkitError):
    """nvcc could not compile the kernel or the plugin."""


class EngineRefusedError(LabkitError):
    """An engine file is foreign, stale or damaged."""

    _render_traceback_ = _message_alone


class RunError(LabkitError):
    """TensorRT or CUDA reported a failure while running."""


class DataSizedError(RunError):
    """An output's size depends on the data, so it has no memory until the engine has run."""


class CrashError(RunError):
    """A child process died, or gave no answer in time."""


class HangError(CrashError):
    """It gave no answer in time."""


class MismatchError(LabkitError):
    """An output is further from its reference than its precision allows."""


class TimingWarning(UserWarning):
    """The figures were taken under conditions that distort them."""


class CacheWarning(UserWarning):
    """A cache could not be read or written, so the work is done without it."""


def summary(error: BaseException) -> str:
    """An exception as one line: its type and first line. After a colon, the second line too."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    message = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {message}"


def listed(names: Iterable[str | None], most: int = 5) -> str:
    """Names for a message."""
    quoted = list(map(repr, names))
    more = len(quoted) - most
    return ", ".join(quoted[:most]) + (f" and {more:,} more" if more > 0 else "")
