"""Reading trtexec's log into figures."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from labkit.base.files import StrPath, user_path
from labkit.errors import UsageError

LIMIT_MIB = 128
# The levels of a run's first and last line, and of what is said of a process that dies.
START, END, CRASH = "RUNNING", ("PASSED", "FAILED"), "!"

# Old releases stamp only stdout. "[TRT] [E]" is Python's logger.
_MARK = re.compile(
    r"(?:\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]\s|(?<!\[TRT\] ))\[([VIWEF])\](?=\s|$)"
    r"|&&&&\s([A-Z_]+)|^(?=Cuda failure)"
)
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
# Figures are matched with all white space removed, so it does not matter where a line was wrapped.
# Each is matched up to its unit, so a number that was cut short is no match.
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
# TensorRT 7 has a heading for each series, and under it a line for each statistic.
_SERIES = {
    "latency": r"Latency:min=|Host[Ll]atency$",
    "enqueue": r"EnqueueTime(?::min=|$)",
    "gpu_compute": r"GPUCompute(?:Time:min=|$)",
}
# What a run prints at most once, in its order. A step back means that another run has begun.
_LANDMARKS = re.compile(
    r"(===ModelOptions===)|(===InferenceOptions===)|(SelectedDevice:)|(Timingtracehas)"
    r"|(===Performancesummary===)|(Throughput:.*qps)|({})".format(")|(".join(_SERIES.values()))
)
_CAPTURE_FAILED = re.compile(
    r"CUDAgraphcapture(?:onthestreamhas)?failed|notpermittedunderCUDAgraph|withoutusingCUDAgraph"
)


@dataclass
class TrtexecRun:
    """One run. Whatever the log does not say is None."""

    file: str | None
    run: int
    """Its place in the file, from 1."""
    status: str | None = None
    """PASSED or FAILED."""
    tool: str | None = None
    """trtexec or tensorrt_rtx."""
    tensorrt_version: str | None = None
    device: str | None = None
    cuda_graph: str | None = None
    """Enabled or Disabled: what was asked for. See `capture_failed`."""
    capture_failed: bool = False
    cut_off: bool = True
    """The run's first or last line is missing."""
    throughput_qps: float | None = None
    gpu_compute_median_ms: float | None = None
    gpu_compute_p99_ms: float | None = None
    gpu_compute_mean_ms: float | None = None
    gpu_compute_percentiles_ms: dict[str, float] = field(default_factory=dict)
    latency_median_ms: float | None = None
    latency_p99_ms: float | None = None
    latency_mean_ms: float | None = None
    enqueue_median_ms: float | None = None
    enqueue_p99_ms: float | None = None
    enqueue_mean_ms: float | None = None
    queries: int | None = None
    build_seconds: float | None = None
    engine_mib: float | None = None
    first_error: str | None = None
    command: str | None = None


@dataclass(slots=True)
class _Message:
    level: str
    text: str
    whole: bool
    """False if its line has no end, so that a name in it may be cut short."""
    after: list[str] = field(default_factory=list)
    """The unmarked lines that follow: more of this message, or another program's output."""

    @property
    def packed(self) -> str:
        return "".join("".join([self.text, *self.after[:8]]).split())


@dataclass
class _Part:
    """A stretch of the log. With neither a banner nor a landmark, it is no run."""

    messages: list[_Message]
    landmark: int = 0
    status: str | None = None
    started: bool = False

    @property
    def is_run(self) -> bool:
        return bool(self.started or self.landmark or self.status)


def read_trtexec_log(path: StrPath) -> list[TrtexecRun]:
    """Every run in the file, in order. A file that holds none is a UsageError."""
    path = user_path(path)
    try:
        with path.open("rb") as file:
            data = file.read((LIMIT_MIB << 20) + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Name a log file.") from error
    if len(data) > LIMIT_MIB << 20:
        raise UsageError(
            f"{path} is over the limit of {LIMIT_MIB} MiB. Drop its verbose lines: grep -vF '[V]'"
        )
    text = decode(data)
    if runs := parse_runs(text, str(path)):
        return runs
    if not text.strip():
        raise UsageError(f"{path} is empty")
    if text.count("\N{REPLACEMENT CHARACTER}") > len(text) / 8:
        raise UsageError(f"{path} is binary, not a trtexec log. If it is an archive, unpack it.")
    raise UsageError(
        f"{path} is not a trtexec log: it has no '&&&& RUNNING' line and no performance summary. "
        "Save one with: trtexec ... > run.log 2>&1"
    )


def decode(data: bytes) -> str:
    """UTF-8, or the UTF-16 of PowerShell. Text that it appends to a UTF-8 file leaves zeros."""
    return data.decode(json.detect_encoding(data), "replace").replace("\0", "")


def parse_runs(text: str, file: str | None = None) -> list[TrtexecRun]:
    parts = [_Part([])]
    for message in _messages(text):
        part = parts[-1]
        if message.level in (START, *END) and not _is_trtexecs(message):
            continue
        if message.level == START:
            parts.append(part := _Part([], started=True))
        elif message.level in END:
            part = _ended_by(message, parts, file)
            part.status = message.level
            parts.append(_Part([]))
        elif message.level != "I":  # It comes from stderr, so it may stand after its run's end.
            part = next((each for each in reversed(parts) if each.is_run), part)
        elif found := _LANDMARKS.match(message.packed):
            if (found.lastindex or 0) <= part.landmark and message != part.messages[-1]:
                parts.append(part := _Part([]))
            part.landmark = found.lastindex or 0
        part.messages.append(message)
    runs = [part for part in parts if part.is_run]
    return [_read(part, TrtexecRun(file, number)) for number, part in enumerate(runs, 1)]


def _messages(text: str) -> Iterator[_Message]:
    """Every message, without colours or whatever was put before it, and with wraps undone."""
    lines = [_unpacked(line) for line in re.split(r"\r*\n|\r", _ESCAPES.sub("", text))]
    marks = [_marks(line) for line in lines]
    width, breaks_words = _wrapping(lines, marks)
    current, prefix, previous = _Message("V", "", whole=True), "", ""
    for number, (line, found) in enumerate(zip(lines, marks, strict=True), start=1):
        ended = number < len(lines)
        for (_, start, level), (end, _, following) in pairwise([*found, (len(line), 0, "")]):
            yield current
            current = _Message(level, line[start:end].lstrip(), whole=ended and not following)
        if found:
            prefix = line[: found[0][0]]
        elif line.strip():
            # A prefix stays the same from line to line, but for its clock.
            same = re.sub(r"\d", "0", line[: len(prefix)]) == re.sub(r"\d", "0", prefix)
            rest = line[len(prefix) :] if same else line
            if width and not current.after and _overflows(previous, rest, width):
                current.text += rest if breaks_words and len(previous) == width else f" {rest}"
                current.whole = ended
            else:
                current.after.append(rest)
        previous = line
    yield current


def _unpacked(line: str) -> str:
    """Docker's log files and `journalctl -o json` hold each line in a JSON object."""
    try:
        entry = json.loads(line) if line.startswith('{"') else {}
    except (ValueError, RecursionError):
        return line
    inner = entry.get("log", entry.get("MESSAGE"))
    return _ESCAPES.sub("", inner).rstrip("\r\n") if isinstance(inner, str) else line


def _marks(line: str) -> list[tuple[int, int, str]]:
    """Where messages start. A line holds several if a run was killed in the middle of one."""
    marks = [(*mark.span(), mark[1] or mark[2] or "E") for mark in _MARK.finditer(line)]
    marks[1:] = [mark for mark in marks[1:] if mark[1] - mark[0] > len("[E]")]
    if marks:
        crash = _LAST_WORDS.search(line, marks[-1][1]) if marks[-1][2] in ("I", "V") else None
    else:
        crash = _LAST_WORDS.search(line) or _DEATH.search(line)
    return [*marks, (crash.start(), crash.start(), CRASH)] if crash else marks


def _wrapping(lines: list[str], marks: list[list[tuple[int, int, str]]]) -> tuple[int, bool]:
    """The width that a console wrapped the lines at, or 0, and whether it broke words."""
    marked = list(zip(lines, marks, strict=True))
    width = max((len(line) for line, found in marked if found and found[0][2] != CRASH), default=0)
    wrapped = [
        len(line)
        for (line, found), (following, own) in pairwise(marked)
        if found and not own and _overflows(line, following, width)
    ]
    if len(wrapped) < 2:  # One is the longest line, followed by some other program's output.
        return 0, False
    return width, sum(length >= width - 1 for length in wrapped) > 0.9 * len(wrapped)


def _overflows(line: str, following: str, width: int) -> bool:
    words = following.split(maxsplit=1)
    return bool(words) and len(line) + 1 + len(words[0]) >= width


def _is_trtexecs(banner: _Message) -> bool:
    """NVIDIA's other samples print the same banners."""
    name = banner.text.partition("#")[0].strip()
    return bool(re.search("trtexec|rtx", name, re.I)) or "TensorRT.trtexec".startswith(name)


def _ended_by(banner: _Message, parts: list[_Part], file: str | None) -> _Part:
    """The run that a closing banner belongs to: the latest open one with its command."""
    runs = [part for part in parts if part.is_run]
    for number, part in reversed(list(enumerate(runs, 1))):
        commands = ("".join(m.text.partition("#")[2].split()) for m in (part.messages[0], banner))
        shorter, longer = sorted(commands, key=len)  # Either may be cut short.
        if part.started and not part.status and longer.startswith(shorter):
            # A search over build routes is the one run that has others inside it.
            if part is parts[-1] or "--tuneBuildRoute" in longer:
                return part
            if parts[-1].started:
                raise UsageError(
                    f"{file}: runs {number} and {len(runs)} wrote at the same time, so "
                    "their figures cannot be told apart. Give each its own log."
                )
    if parts[-1].started:
        parts.append(_Part([]))
    return parts[-1]


def _read(part: _Part, run: TrtexecRun) -> TrtexecRun:
    information = [message for message in part.messages if message.level == "I"]
    packed = "".join(f"{message.packed}\n" for message in information)
    whole = "\n".join(message.text.strip() for message in information if message.whole)
    run.status, run.cut_off = part.status, not (part.started and part.status)
    run.device = _last(r"^Selected Device: *(\S.*)", whole)
    version = r"^TensorRT(?:[- ]RTX)? version: (\d+(?:\.\d+){2,3}|\d{4,6})(?![\d.])"
    run.tensorrt_version = _last(version, whole)
    run.cuda_graph = _last(r"^CUDAGraph:(Enabled|Disabled)", packed)
    for message in part.messages:
        if message.level in (START, *END):
            _read_banner(message, run)
    _read_figures(packed, run)
    # The warning about a failed capture goes to stderr, which is often not saved.
    if capture := _last(r"^CapturingCUDAgraph([\s\S]*)", packed):
        timed = _last(r"^(Timingtracehas|Throughput:)", capture)
        run.cuda_graph = "Enabled"
        run.capture_failed = bool(timed) and "SuccessfullycapturedCUDAgraph" not in capture
    complaints = (message.packed for message in part.messages if message.level in ("W", "E", "F"))
    if run.cuda_graph != "Disabled" and any(map(_CAPTURE_FAILED.search, complaints)):
        run.capture_failed = True
    run.first_error = _first_error(part.messages)
    return run


def _read_banner(banner: _Message, run: TrtexecRun) -> None:
    name, _, command = (text.strip() for text in banner.text.partition("#"))
    if "rtx" in name.lower() or re.match(r"(?:(?! --).)*tensorrt_rtx\S*( |$)", command):
        run.tool = "tensorrt_rtx"
    elif "trtexec" in name:
        run.tool = run.tool or "trtexec"
    if banner.whole and command:
        run.command = run.command or command
    # 8401 is 8.4.1. From release 10 on the minor number has two digits: 101601 is 10.16.1.
    if packed := re.search(r" v(?:(\d)(\d)|(\d\d?)(\d\d))(\d\d)\]", name):
        numbers = (str(int(number)) for number in packed.groups() if number)
        run.tensorrt_version = run.tensorrt_version or ".".join(numbers)
    if "--rtxCudaGraphStrategy=wholeGraph" in command:  # A mechanism apart from --useCudaGraph.
        run.cuda_graph = "Enabled"


def _read_figures(packed: str, run: TrtexecRun) -> None:
    # TensorRT 7 prints 0 queries and 0 qps for a model with an explicit batch, which is no figure.
    run.throughput_qps = _figure(rf"^[Tt]hroughput:(?!0qps){_NUMBER}qps", packed)
    queries = _last(r"^Timingtracehas([1-9]\d{0,11})queries", packed)
    run.queries = int(queries) if queries else None
    run.build_seconds = _figure(rf"^Enginebuiltin{_NUMBER}sec", packed)
    exact = _figure(rf"^(?:Created|Loaded)enginewithsize:{_NUMBER}MiB", packed)
    run.engine_mib = exact or _figure(r"^\[TRT\]Loadedenginesize:([1-9]\d{0,8})Mi?B", packed)
    for series, start in _SERIES.items():
        text = _last(rf"^(?:{start})(.*(?:\n(?:min|max|mean|median|percentile):.*)*)", packed) or ""
        text = re.sub(r"percentile:(.*?ms)at([\d.]+)%", r"percentile(\2%)=\1", text)
        for name, label in {"median": "median", "mean": "mean", "p99": r"\(99%\)"}.items():
            setattr(run, f"{series}_{name}_ms", _figure(rf"{label}[=:]{_NUMBER}ms", text))
        if series == "gpu_compute":
            found = re.findall(rf"percentile\(([\d.]+)%\)={_NUMBER}ms", text)
            finite = {rank: float(ms) for rank, ms in found if math.isfinite(float(ms))}
            run.gpu_compute_percentiles_ms = finite


def _first_error(messages: list[_Message]) -> str | None:
    """Once a run has passed and other output has followed, a crash is some other program's."""
    passed = False
    for message in messages:
        if message.level == CRASH:
            reason = [line for line in message.after[:1] if "what():" in line]
            return " ".join(" ".join([message.text, *reason]).split())
        if passed or (message.level == "PASSED" and message.after):
            break
        if message.level in ("E", "F") and message.text.strip():
            return message.text.strip()
        passed = message.level == "PASSED"
    return None


def _last(pattern: str, text: str) -> str | None:
    found = re.findall(pattern, text, re.MULTILINE)
    return found[-1] if found else None


def _figure(pattern: str, text: str) -> float | None:
    number = _last(pattern, text)
    return float(number) if number and math.isfinite(float(number)) else None
