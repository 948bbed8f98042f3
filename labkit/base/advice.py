"""A check's advice is written with the command's flags, and reaches Python as its parameters."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from labkit.errors import LabkitError, UnavailableError

FROM_COMMAND = ContextVar("from_command", default=False)
_FLAG = re.compile(
    r"(?<![^ (])--(inputs|preprocess|precision|metric|tolerance|reference|calibration|smooth"
    r"|operators|shapes|out|like|keep-samples|fail-on|time-budget)(?![\w=/-])"
    # A value is told from the next word of the sentence by a digit, a colon or an equals sign.
    r"(?: (auto|[\w*./-]*[\d:=][\w*./:=@-]*?(?:\.\.\.)?)(?=[.,]?(?: |$)))?"
)


def for_the_caller(text: str) -> str:
    """From Python, `--precision int8` reads `precision="int8"`, and `--out` reads `out`."""
    return text if FROM_COMMAND.get() else _FLAG.sub(_parameter, text)


def _parameter(flag: re.Match[str]) -> str:
    name, value = flag[1].replace("-", "_"), flag[2]
    return f'`{name}="{value}"`' if value else f"`{name}`"


@contextmanager
def errors_for_the_caller() -> Iterator[None]:
    """The same for the message of an error, and a lack of memory as one. It also decorates."""
    try:
        yield
    except LabkitError as error:
        error.args = (for_the_caller(str(error)),)
        raise
    except MemoryError as error:
        raise UnavailableError(str(error) or "the host ran out of memory.") from error
