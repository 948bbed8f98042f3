"""The runs in a log of trtexec 7 to 11, or of tensorrt_rtx. It imports without torch."""

import re

from labkit.errors import UsageError
from labkit.files import StrPath, user_path
from labkit.trtexec.figures import (
    HEADINGS,
    SERIES,
    TrtexecRun,
    read_figures,
    read_settings,
    read_statistic_line,
)
from labkit.trtexec.log_text import BANNER, CRASH, Message, messages, read_log_text

# What a run prints at most once, in its order. A step back means that another run has begun.
_LANDMARKS = (
    "===ModelOptions===",
    "===InferenceOptions===",
    "SelectedDevice:",
    "Timingtracehas",
    "===Performancesummary===",
    "Throughput:",
    *(f"{label}min=" for label in SERIES),
)
_BANNER = re.compile(r"(RUNNING|PASSED|FAILED)\b([^#]*)(?:#(.*))?")
_CAPTURE_FAILED = re.compile(
    r"CUDAgraphcapture(?:onthestreamhas)?failed|notpermittedunderCUDAgraph|withoutusingCUDAgraph"
)


def read_trtexec_log(path: StrPath) -> list[TrtexecRun]:
    """Every run in the file, in order. A file that holds none is a UsageError."""
    path = user_path(path)
    text = read_log_text(path)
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


def parse_runs(text: str, file: str | None = None) -> list[TrtexecRun]:
    reader = _Reader(file)
    for message in messages(text):
        if message.level == BANNER:
            reader.banner(message)
        elif message.level == "I":
            reader.information(message)
        elif message.level == CRASH:
            reader.crash(message)
        elif message.level != "V":
            reader.complaint(message)
        reader.previous = message
    return reader.runs


class _Reader:
    def __init__(self, file: str | None) -> None:
        self.file = file
        self.runs: list[TrtexecRun] = []
        self.open: TrtexecRun | None = None
        # What is said outside any run. It counts if it turns out to be a run without its start.
        self.loose = TrtexecRun(file, 1)
        self.with_start: set[int] = set()
        self.landmark, self.landmark_text = -1, ""
        self.capturing = False
        self.heading: str | None = None
        self.previous = Message("I", "", whole=True)

    def begin(self, *, at_start: bool = False) -> TrtexecRun:
        number = len(self.runs) + 1
        if at_start:
            self.with_start.add(number)
        if at_start or self.open:
            self.loose, self.capturing = TrtexecRun(self.file, number), False
        self.open, self.loose = self.loose, TrtexecRun(self.file, number + 1)
        self.runs.append(self.open)
        self.landmark, self.landmark_text, self.heading = -1, "", None
        return self.open

    def banner(self, message: Message) -> None:
        if not (match := _BANNER.match(message.text)):
            return
        word, name, command = match[1], match[2].strip(), (match[3] or "").strip()
        if not re.search("trtexec|rtx", name, re.I) and not "TensorRT.trtexec".startswith(name):
            return  # NVIDIA's other samples print the same banners.
        if word == "RUNNING":
            run = self.begin(at_start=True)
        else:
            run, self.open, self.capturing = self.ended_by(command), None, False
            run.status, run.cut_off = word, run.run not in self.with_start
        if re.search(r"rtx", name, re.I) or re.match(r"(?:(?! --).)*tensorrt_rtx\S*( |$)", command):
            run.tool = "tensorrt_rtx"
        elif "trtexec" in name:
            run.tool = run.tool or "trtexec"
        if message.whole and command:
            run.command = run.command or command
        if packed := re.search(r" v(\d{4,6})\]", name):
            run.tensorrt_version = run.tensorrt_version or _dotted(int(packed[1]))
        if "--rtxCudaGraphStrategy=wholeGraph" in command:  # A mechanism apart from --useCudaGraph.
            run.cuda_graph = "Enabled"

    def ended_by(self, command: str) -> TrtexecRun:
        """The run that a closing banner belongs to: the latest open one with its command."""
        wanted = _squeezed(command)
        for run in (run for run in reversed(self.runs) if run.status is None):
            own = _squeezed(run.command or "")
            if not (own.startswith(wanted) or wanted.startswith(own)):
                continue
            # A search over build routes is the one run that has others inside it.
            if run is self.open or "--tuneBuildRoute" in own:
                return run
            if own and self.open and self.open.run in self.with_start:
                raise UsageError(
                    f"{self.file}: runs {run.run} and {self.open.run} wrote at the same time, so "
                    "their figures cannot be told apart. Give each its own log."
                )
        return self.begin()

    def information(self, message: Message) -> None:
        packed = _squeezed(message.text, *message.after[:8])
        if self.open and self.heading and read_statistic_line(self.open, self.heading, packed):
            self.landmark_text = ""  # The same heading again now begins another run.
            return
        if heading := HEADINGS.get(message.text.strip().lower()):
            packed = f"{heading}min="
        step = next((i for i, start in enumerate(_LANDMARKS) if packed.startswith(start)), None)
        if step is not None and (not packed.startswith("Throughput") or "qps" in packed):
            if self.open is None or (step <= self.landmark and packed != self.landmark_text):
                self.begin()
            self.landmark, self.landmark_text = step, packed
        run, self.heading = self.open or self.loose, heading
        read_settings(run, message)
        read_figures(run, packed)
        # The warning about a failed capture goes to stderr, which is often not saved.
        if packed.startswith("CapturingCUDAgraph"):
            run.cuda_graph, self.capturing = "Enabled", True
        elif packed.startswith("SuccessfullycapturedCUDAgraph"):
            self.capturing = False
        elif self.capturing and packed.startswith(("Timingtracehas", "Throughput:")):
            run.capture_failed = True

    def complaint(self, message: Message) -> None:
        """These come from stderr, so they may stand after the end of their run."""
        run = self.open or (self.runs[-1] if self.runs else self.loose)
        if _CAPTURE_FAILED.search(_squeezed(message.text, *message.after[:2])):
            run.capture_failed = run.capture_failed or run.cuda_graph != "Disabled"
        if message.level != "W" and run.status != "PASSED":
            run.first_error = run.first_error or message.text.strip() or None

    def crash(self, message: Message) -> None:
        """Once a run has passed and other output has followed, a crash is some other program's."""
        run = self.open or (self.runs[-1] if self.runs else self.loose)
        at_exit = self.previous.level == BANNER and not self.previous.after
        if run.status != "PASSED" or at_exit:
            reason = [line for line in message.after[:1] if "what():" in line]
            run.first_error = run.first_error or " ".join(" ".join([message.text, *reason]).split())


def _squeezed(*parts: str) -> str:
    return "".join("".join(parts).split())


def _dotted(packed: int) -> str:
    """8401 is 8.4.1. From release 10 on the minor number has two digits: 101601 is 10.16.1."""
    major, rest = divmod(packed, 1000 if packed < 10000 else 10000)
    return f"{major}.{rest // 100}.{rest % 100}"
