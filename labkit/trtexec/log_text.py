"""From a log as somebody saved it back to the messages that trtexec wrote."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from labkit.errors import UsageError

LIMIT_MIB = 128
BANNER = "&"
"""The level given to the `&&&&` lines that open and close a run."""
CRASH = "!"
"""The level given to what the C library, the C++ runtime or a shell says of a process that dies."""

_STAMPED = re.compile(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]\s\[([VIWEF])\]|&&&&\s(?=[A-Z])")
# Old releases stamp stdout and write the rest to stderr. "[TRT] [E]" is Python's logger.
_UNSTAMPED = re.compile(r"(?<!\[TRT\] )\[([VIWEF])\](?=\s|$)|^(?=Cuda failure)")
# These go to stderr at once, so they may also stand at the end of an unfinished line.
_LAST_WORDS = re.compile(
    r"\b(?:trtexec|tensorrt_rtx)[\w.-]*: (?:\S+:\d+: |symbol lookup error)"
    r"|(?<!\S)[\w.-]+: \S+:\d+: .*Assertion [`'\u2018]|terminate called |pure virtual method called"
    r"|Segmentation fault|(?:Aborted|Bus error|Illegal instruction) +\(core dumped\)"
)
# Words that mean a crash only on a line that is not one of trtexec's messages.
_DEATH = re.compile(
    r"Assertion failed: .*, file |\*\*\* .* detected \*\*\*|double free or corruption"
    r"|corrupted (?:size vs|double-linked)|\b(?:free|malloc|realloc|munmap_chunk)\(\): "
    r"|\b(?:Aborted|Killed|Bus error|Illegal instruction|Floating point exception)"
    r"(?= *$| +\(core dumped\)|  )|(?<=zsh: )(?:segmentation fault|abort|IOT instruction|killed)"
)
# Colours and cursor moves, also as syslog and `cat -v` spell them; then window titles.
_ESCAPES = re.compile(r"(?:\x1b|#033|\^\[)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*\x07|\x1b\(B")


@dataclass(slots=True)
class Message:
    level: str
    text: str
    whole: bool
    """False if its line has no end, so that a name in it may be cut short."""
    after: list[str] = field(default_factory=list)
    """The unmarked lines that follow: more of this message, or another program's output."""


def read_log_text(path: Path) -> str:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name the log files in it.")
    try:
        with path.open("rb") as file:
            data = file.read((LIMIT_MIB << 20) + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > LIMIT_MIB << 20:
        raise UsageError(
            f"{path} is over the limit of {LIMIT_MIB} MiB. Drop its verbose lines: grep -vF '[V]'"
        )
    return decode(data)


def decode(data: bytes) -> str:
    """UTF-8, or the UTF-16 of PowerShell. Text that it appends to a UTF-8 file leaves zeros."""
    return data.decode(json.detect_encoding(data), "replace").replace("\0", "")


def messages(text: str) -> Iterator[Message]:
    """Every message, without colours or whatever was put before it, and with wraps undone."""
    lines = [_unpacked(line) for line in re.split(r"\r*\n|\r", _ESCAPES.sub("", text))]
    marks = [_marks(line) for line in lines]
    width, hard = _wrapping(lines, marks)
    current: Message | None = None
    prefix = previous = ""
    for number, (line, found) in enumerate(zip(lines, marks, strict=True), start=1):
        ended = number < len(lines)
        for index, (start, end, level) in enumerate(found):
            if current:
                yield current
            last = index == len(found) - 1
            body = line[end : None if last else found[index + 1][0]]
            current = Message(level, body.lstrip(), whole=ended and last)
            prefix = prefix if index else line[:start]
        if current and not found and line.strip():
            rest = (
                line[len(prefix) :] if _outline(line[: len(prefix)]) == _outline(prefix) else line
            )
            if width and not current.after and _overflows(previous, rest, width):
                tight = previous.endswith(" ") or (hard and len(previous) == width)
                current.text += rest if tight else f" {rest}"
                current.whole = ended
            else:
                current.after.append(rest)
        previous = line
    if current:
        yield current


def _unpacked(line: str) -> str:
    """Docker's log files and `journalctl -o json` hold each line in a JSON object."""
    if not line.startswith('{"'):
        return line
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return line
    inner = entry.get("log", entry.get("MESSAGE"))
    return _ESCAPES.sub("", inner).rstrip("\r\n") if isinstance(inner, str) else line


def _marks(line: str) -> tuple[tuple[int, int, str], ...]:
    """Where messages start. A line holds several if a run was killed in the middle of one."""
    marks = tuple((*mark.span(), mark[1] or BANNER) for mark in _STAMPED.finditer(line))
    if not marks and (mark := _UNSTAMPED.search(line)):
        marks = ((*mark.span(), mark[1] or "E"),)
    if marks:
        crash = _LAST_WORDS.search(line, marks[-1][1]) if marks[-1][2] in "IV" else None
    else:
        crash = _LAST_WORDS.search(line) or _DEATH.search(line)
    return (*marks, (crash.start(), crash.start(), CRASH)) if crash else marks


def _wrapping(lines: list[str], marks: list[tuple]) -> tuple[int | None, bool]:
    """The width that a console wrapped the lines at, if any, and whether it broke words."""
    own = (line for line, found in zip(lines, marks, strict=True) if found and found[0][2] != CRASH)
    width = max(map(len, own), default=0)
    wrapped = [
        len(line)
        for (line, found), (following, marked) in pairwise(zip(lines, marks, strict=True))
        if found and not marked and _overflows(line, following, width)
    ]
    if len(wrapped) < 2:  # One is the longest line, followed by some other program's output.
        return None, False
    return width, sum(length >= width - 1 for length in wrapped) > 0.9 * len(wrapped)


def _overflows(line: str, following: str, width: int) -> bool:
    words = following.split(maxsplit=1)
    return bool(words) and len(line) + 1 + len(words[0]) >= width


def _outline(prefix: str) -> str:
    """What stays the same in a prefix from line to line, while its clock runs."""
    return re.sub(r"\d", "0", prefix)
