"""Reading trtexec logs: small ones written here, and real ones where they are at hand."""

import csv
import gzip
import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from labkit.base.files import ROOT
from labkit.base.worker import child_environment
from labkit.engine.trtexec.log import LIMIT_MIB, parse_runs, read_trtexec_log
from labkit.errors import UsageError

REAL = Path(os.environ.get("LABKIT_TRTEXEC_LOGS") or ROOT.parent / "shared" / "trtexec-logs")
STAMP = "[03/14/2026-09:26:53]"
GPU = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
COMMAND = "trtexec --onnx=models/a_rather_long_name.onnx --stronglyTyped --shapes=x:1x3x480x640"


def series(label, median, percentiles):
    tail = "".join(f", percentile({key}%) = {value} ms" for key, value in percentiles.items())
    return f"I {label}: min = 0.01 ms, max = 9.5 ms, mean = 0.75 ms, median = {median} ms{tail}"


def summary(qps="1234.56", percentiles=None):
    return [
        "I Timing trace has 3704 queries over 3.0003 s",
        "I === Performance summary ===",
        f"I Throughput: {qps} qps",
        series("Latency", 0.875, {99: 1.375}),
        series("End-to-End Host Latency", 7, {99: 8}),
        series("Enqueue Time", 0.0625, {99: 0.125}),
        series("H2D Latency", 0, {99: 0}),
        series("GPU Compute Time", 0.71875, percentiles or {90: 0.8, 95: 0.9, 99: 1.03125}),
        "I Total GPU Compute Time: 2.778 s",
        "V GPU Compute Time: an explanation, which is no figure",
    ]


def log(*body, status="PASSED", graph="Disabled", command=COMMAND, version="10.16.1", name=None):
    """A run around `body`, in which each line starts with its level."""
    name = name or "TensorRT.trtexec [TensorRT v101601] [b11]"
    lines = [
        "I === Model Options ===",
        "I === Inference Options ===",
        f"I CUDA Graph: {graph}",
        f"I Selected Device: {GPU}",
        "I Selected Device ID: 0",
        f"I TensorRT version: {version}",
        *body,
    ]
    stamped = "".join(f"{STAMP} [{line[0]}]{line[1:]}\n" for line in lines)
    ending = f"&&&& {status} {name} # {command}\n" if status else ""
    return f"&&&& RUNNING {name} # {command}\n{stamped}{ending}"


BUILD = ["I Engine built in 12.625 sec.", "I Created engine with size: 22.4375 MiB"]
GOOD = log(*BUILD, "I [TRT] Loaded engine size: 22 MiB", *summary())
FAILED = log("E [TRT] no such plugin", "E Engine set up failed", status="FAILED")


def each_line(change):
    return lambda text: "".join(f"{change(line, n)}\n" for n, line in enumerate(text.splitlines()))


def chopped(width, trim=str):
    return each_line(
        lambda line, _: "\n".join(trim(line[i : i + width]) for i in range(0, len(line), width))
    )


def encoded(encoding, mark=""):
    return lambda text: (mark + text.replace("\n", "\r\n")).encode(encoding)


def appended_in_utf16(text):
    middle = text.index("\n", len(text) // 2) + 1
    return text[:middle].encode() + text[middle:].encode("utf-16")


in_ci = each_line(lambda line, n: f"2026-03-14T09:26:{n % 60:02}.{n:07}Z {line}")
SAVED = {
    "crlf": encoded("utf-8"),
    "cr": lambda text: text.replace("\n", "\r"),
    "cr-crlf": lambda text: text.replace("\n", "\r\r\n"),
    "no-last-newline": str.rstrip,
    "utf-8-bom": encoded("utf-8-sig"),
    "utf-16-le": encoded("utf-16-le"),
    "utf-16-be": encoded("utf-16-be"),
    "utf-16-le-bom": encoded("utf-16-le", "\ufeff"),
    "utf-16-be-bom": encoded("utf-16-be", "\ufeff"),
    "utf-16-appended": appended_in_utf16,
    "code-page": lambda text: f"C:\\Users\\René> run.bat\n{text}".encode("cp1252"),
    "colours": lambda text: re.sub(r"\[[IWE]\]|PASSED|qps", "\x1b[1;32m\\g<0>\x1b[0m\x1b[K", text),
    "ci": in_ci,
    "compose": each_line(lambda line, _: f"bench-1  | {line}"),
    "journald": each_line(lambda line, _: f"Mar 14 09:26:53 orin sh[812]: #033[0m{line}"),
    "docker-json": each_line(lambda line, _: json.dumps({"log": f"{line}\n", "stream": "stdout"})),
    "doubled-newlines": lambda text: text.replace("\n", "\n\n"),
    "among-other-output": lambda text: f"$ ./bench.sh\n{text}[I] Done\nThroughput: 5 qps\n",
    "wrapped-at-80": chopped(80),
    "wrapped-and-trimmed": chopped(80, str.rstrip),
    "wrapped-in-ci": lambda text: in_ci(chopped(100)(text)),
    "powershell": lambda text: encoded("utf-16")(chopped(120)(text)),
    "wrapped-at-words": each_line(
        lambda line, _: textwrap.fill(line, 90, break_long_words=False, break_on_hyphens=False)
    ),
}


def read(tmp_path, content):
    path = tmp_path / "run.log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [replace(run, file=None) for run in read_trtexec_log(path)]


def labkit(*arguments):
    command = [sys.executable, "-m", "labkit", "trtexec", *map(str, arguments)]
    environment = {**child_environment(), "COLUMNS": "40"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_every_figure_comes_from_its_own_line():
    (run,) = parse_runs(GOOD, "a.log")
    assert asdict(run) == {
        "file": "a.log",
        "run": 1,
        "status": "PASSED",
        "tool": "trtexec",
        "tensorrt_version": "10.16.1",
        "device": GPU,
        "cuda_graph": "Disabled",
        "capture_failed": False,
        "cut_off": False,
        "throughput_qps": 1234.56,
        "gpu_compute_median_ms": 0.71875,
        "gpu_compute_p99_ms": 1.03125,
        "gpu_compute_mean_ms": 0.75,
        "gpu_compute_percentiles_ms": {"90": 0.8, "95": 0.9, "99": 1.03125},
        "latency_median_ms": 0.875,
        "latency_p99_ms": 1.375,
        "latency_mean_ms": 0.75,
        "enqueue_median_ms": 0.0625,
        "enqueue_p99_ms": 0.125,
        "enqueue_mean_ms": 0.75,
        "queries": 3704,
        "build_seconds": 12.625,
        "engine_mib": 22.4375,
        "first_error": None,
        "command": COMMAND,
    }


def test_runs_in_one_file_share_nothing():
    killed = log(*BUILD, status=None) + f"{STAMP} [I] Throughput: 12"
    runs = parse_runs(GOOD + FAILED + killed + log(*BUILD) + log(*summary("7"), graph="Enabled"))
    assert [(r.run, r.status, r.throughput_qps, r.build_seconds, r.cut_off) for r in runs] == [
        (1, "PASSED", 1234.56, 12.625, False),
        (2, "FAILED", None, None, False),
        (3, None, None, 12.625, True),
        (4, "PASSED", None, 12.625, False),
        (5, "PASSED", 7, None, False),
    ]
    assert [run.first_error for run in runs] == [None, "[TRT] no such plugin", None, None, None]


@pytest.mark.parametrize("form", SAVED)
def test_the_way_a_log_was_saved_changes_nothing(tmp_path, form):
    text = GOOD + FAILED + GOOD
    assert read(tmp_path, SAVED[form](text)) == parse_runs(text)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_log_cut_at_any_character_gives_true_values_or_none(wrapped):
    text = (chopped(80) if wrapped else str)(log(*BUILD, *summary()))
    (whole,) = map(asdict, parse_runs(text))
    pieces = [text[:i] for i in range(20, text.index("&&&& PASSED"))]
    pieces += [text[i:] for i in range(1, text.index("&&&& PASSED"))]
    for piece in pieces:
        (run,) = map(asdict, parse_runs(piece))
        assert run.pop("cut_off")
        assert run.pop("gpu_compute_percentiles_ms").items() <= (
            whole["gpu_compute_percentiles_ms"].items()
        )
        if wrapped:  # A line that ends just where it was wrapped looks complete.
            del run["command"], run["device"]
        assert {key: value for key, value in run.items() if value not in (None, whole[key])} == {}


def test_the_tail_of_a_log_keeps_what_it_has():
    (run,) = parse_runs(GOOD[GOOD.index("TensorRT version") :])
    assert (run.status, run.device, run.tensorrt_version) == ("PASSED", None, "10.16.1")
    assert (run.build_seconds, run.throughput_qps, run.command) == (12.625, 1234.56, COMMAND)
    (run,) = parse_runs(FAILED[FAILED.index("TensorRT version") :])
    assert (run.status, run.first_error) == ("FAILED", "[TRT] no such plugin")


def test_summaries_picked_out_with_grep_stay_apart():
    lines = (log(*summary("10")) + log(*summary("20"))).splitlines(keepends=True)
    runs = parse_runs("".join(line for line in lines if re.search("Throughput|GPU Comp", line)))
    assert [(r.throughput_qps, r.gpu_compute_median_ms) for r in runs] == [
        (10, 0.71875),
        (20, 0.71875),
    ]


def seventh(median, qps="812.5", queries=2440):
    """TensorRT 7's summary."""
    return [
        f"I Timing trace has {queries} queries over 3.003 s",
        "I Host Latency",
        "I min: 1.25 ms (end to end 2.25 ms)",
        "I mean: 1.625 ms (end to end 2.625 ms)",
        "I median: 1.5 ms (end to end 2.5 ms)",
        "I percentile: 1.875 ms at 99% (end to end 2.875 ms at 99%)",
        f"I throughput: {qps} qps",
        "I walltime: 3.003 s",
        "I Enqueue Time",
        "I min: 0.125 ms",
        "I median: 0.25 ms",
        "I GPU Compute",
        "I min: 1 ms",
        "I max: 4 ms",
        "I mean: 1.1875 ms",
        f"I median: {median} ms",
        "I percentile: 1.375 ms at 99%",
        "I total compute time: 2.9 s",
    ]


@pytest.mark.parametrize("form", [None, *SAVED])
def test_the_summary_of_tensorrt_7(tmp_path, form):
    text = log(*seventh(1.125), name="TensorRT.trtexec") + log(*seventh(1.0625, "0", 0))
    first, second = read(tmp_path, SAVED.get(form, str)(text))
    assert {key: value for key, value in asdict(first).items() if key.endswith("_ms")} == {
        "gpu_compute_median_ms": 1.125,
        "gpu_compute_p99_ms": 1.375,
        "gpu_compute_mean_ms": 1.1875,
        "gpu_compute_percentiles_ms": {"99": 1.375},
        "latency_median_ms": 1.5,
        "latency_p99_ms": 1.875,
        "latency_mean_ms": 1.625,
        "enqueue_median_ms": 0.25,
        "enqueue_p99_ms": None,
        "enqueue_mean_ms": None,
    }
    assert (first.throughput_qps, first.queries) == (812.5, 2440)
    assert (second.throughput_qps, second.queries) == (None, None)
    assert second.gpu_compute_median_ms == 1.0625


def test_pasted_pieces_of_tensorrt_7_stay_apart():
    lines = [*seventh(2)[-7:], *seventh(3)[-7:], "I median: 9 ms"]
    runs = parse_runs("".join(f"{STAMP} [I]{line[1:]}\n" for line in lines))
    assert [run.gpu_compute_median_ms for run in runs] == [2, 3]


ASSERTION = "trtexec: conv.cpp:12: void run(): Assertion `rank == 4' failed."
THROWN = "terminate called after throwing an instance of 'std::out_of_range'"


@pytest.mark.parametrize("form", [None, "ci", "crlf", "journald", "wrapped-at-80"])
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (f"{ASSERTION}\nAborted (core dumped)", ASSERTION),
        (f"{STAMP} [I] [TRT] {ASSERTION}", ASSERTION),
        (f"{STAMP} [E] no memory\n{ASSERTION}", "no memory"),
        (f"{THROWN}\n  what():  at\nAborted", f"{THROWN} what(): at"),
        ("Segmentation fault (core dumped)", "Segmentation fault (core dumped)"),
        ("go.sh: line 3:  81 Killed      trtexec", "Killed trtexec"),
        ("free(): invalid pointer\nAborted", "free(): invalid pointer"),
        ("Aborted", "Aborted"),
        (f"{STAMP} [I] Layer Aborted\nProducer name: pytorch", None),
    ],
)
def test_a_crash_is_the_first_error(tmp_path, form, ending, error):
    text = f"{GOOD}{log(*BUILD, status=None)}{ending}\n{GOOD}"
    runs = read(tmp_path, SAVED.get(form, str)(text))
    assert [run.first_error for run in runs] == [None, error, None]
    assert [run.status for run in runs] == ["PASSED", None, "PASSED"]


def test_a_crash_after_a_pass_counts_only_if_nothing_came_between():
    assert parse_runs(f"{GOOD}{ASSERTION}\n")[0].first_error == ASSERTION
    assert parse_runs(f"{GOOD}$ ./other\nSegmentation fault\n")[0].first_error is None


def test_another_percentile_is_not_taken_for_p99():
    (run,) = parse_runs(log(*summary(percentiles={50: 0.5, 99.9: 4.5})))
    assert run.gpu_compute_p99_ms is None
    assert run.gpu_compute_percentiles_ms == {"50": 0.5, "99.9": 4.5}


@pytest.mark.parametrize("written, value", [("1.25e+06", 1.25e6), ("inf", None), ("-nan", None)])
def test_numbers_as_cpp_prints_them(written, value):
    (run,) = parse_runs(log(*summary(written, {95: written, 99: 2})))
    assert (run.throughput_qps, run.gpu_compute_percentiles_ms.get("95")) == (value, value)
    assert run.gpu_compute_p99_ms == 2


def test_an_engine_size_rounded_down_to_nothing_is_missing():
    assert parse_runs(log("I [TRT] Loaded engine size: 0 MiB"))[0].engine_mib is None


CAPTURING = "I Capturing CUDA graph for the current execution context"


@pytest.mark.parametrize(
    "lines, failed",
    [
        (["W The CUDA graph capture on the stream has failed."], True),
        (["W CUDA graph capture failed. The inference will be launched without it."], True),
        ([CAPTURING], True),  # With stderr not saved.
        ([CAPTURING, "I Successfully captured CUDA graph for the current execution"], False),
        ([], False),
    ],
)
def test_a_failed_capture_is_told_from_a_graph(lines, failed):
    first, second = parse_runs(log(*lines, *summary(), graph="Enabled") + GOOD)
    assert (first.status, first.cuda_graph, first.capture_failed) == ("PASSED", "Enabled", failed)
    assert not second.capture_failed


def test_stderr_saved_after_stdout_belongs_to_the_run():
    (run,) = parse_runs(log(status="FAILED") + "[E] Error opening engine file\n")
    assert run.first_error == "Error opening engine file"


def test_tensorrt_rtx_is_not_taken_for_tensorrt():
    command = r"C:\rtx\bin\tensorrt_rtx.exe --onnx=m.onnx --rtxCudaGraphStrategy=wholeGraph"
    (run,) = parse_runs(log(*summary(), command=command, version="1.4.0"))
    assert (run.tool, run.tensorrt_version, run.cuda_graph) == ("tensorrt_rtx", "1.4.0", "Enabled")
    assert parse_runs(log(command="trtexec --onnx=tensorrt_rtx.onnx"))[0].tool == "trtexec"


def test_a_search_over_build_routes_holds_its_runs():
    search = "TensorRT.trtexec [TensorRT v110100] [b1] # trtexec --tuneBuildRoutes=all\n"
    task = "&&&& TASK_BEGIN [iter=0] BuildRoute = ''\n"
    runs = parse_runs(f"&&&& RUNNING {search}{task}{GOOD}{log(status=None)}&&&& PASSED {search}")
    assert [(run.status, run.tensorrt_version, run.throughput_qps) for run in runs] == [
        ("PASSED", "11.1.0", None),
        ("PASSED", "10.16.1", 1234.56),
        (None, "10.16.1", None),
    ]


def test_runs_that_wrote_at_once_are_refused():
    one, other = GOOD.splitlines(), log(*summary(), command="trtexec --onnx=b.onnx").splitlines()
    with pytest.raises(UsageError, match="runs 1 and 2 wrote at the same time"):
        parse_runs("\n".join([one[0], other[0], *one[1:], *other[1:]]))


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b"bash: trtexec: command not found\n", "is not a trtexec log"),
        ("some notes\r\n".encode("utf-16"), "is not a trtexec log"),
        (b"[I] RUNNING | Command: polygraphy run\n[E] FAILED\n", "is not a trtexec log"),
        (b"&&&& RUNNING TensorRT.sample_onnx_mnist # ./sample\n", "is not a trtexec log"),
        (gzip.compress(GOOD.encode(), mtime=0), "is binary"),
    ],
    ids=["empty", "only-a-bom", "shell", "utf-16", "polygraphy", "sample", "gzip"],
)
def test_what_is_no_log_is_refused(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


def test_what_cannot_be_read_is_refused(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate((LIMIT_MIB << 20) + 1)
    for name, cause in {"huge.log": "the limit", ".": "directory", "x": "No such file"}.items():
        with pytest.raises(UsageError, match=cause):
            read_trtexec_log(tmp_path / name)


def test_the_command_prints_json_or_one_line_of_error(tmp_path):
    good, failed, notes = tmp_path / "good.log", tmp_path / "failed.log", tmp_path / "notes.txt"
    for path, text in ((good, GOOD), (failed, FAILED), (notes, "notes")):
        path.write_text(text)
    done = labkit(good, failed, "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout) == [asdict(read_trtexec_log(p)[0]) for p in (good, failed)]
    done = labkit(good, notes, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "notes.txt is not a trtexec log" in done.stderr


def test_the_table_keeps_its_digits_and_shows_text_as_text(tmp_path):
    path = tmp_path / "[bold]a.log"
    odd = log("E [/red] :smile: \x1bc\x07\x9b2J", status="FAILED")
    path.write_text(GOOD + odd + log(CAPTURING, *summary(), graph="Enabled", status=None))
    shown = labkit(path).stdout
    assert re.search(r"1 +PASSED +Disabled +1234.56 +0.71875 +1.03125 +0.0625", shown)
    assert re.search(r"2 +FAILED +Disabled +- +- +- +-", shown)
    assert re.search(r"3 +unknown +failed", shown)
    assert "[bold]a.log, run 1: TensorRT 10.16.1" in shown
    assert r"; error: [/red] :smile: \x1bc\x07\x9b2J" in shown
    assert re.search("run 3: .*the log lacks its end", shown)


def test_reading_needs_neither_torch_nor_tensorrt():
    script = "import sys, labkit.cli; labkit.read_trtexec_log; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert [name for name in loaded.split() if name.startswith((b"torch", b"tensorrt"))] == []


@pytest.mark.skipif(not (REAL / "expected.tsv").is_file(), reason="no LABKIT_TRTEXEC_LOGS folder")
@pytest.mark.parametrize("form", ["as-it-is", *SAVED])
def test_real_logs(tmp_path, form):
    with (REAL / "expected.tsv").open(newline="") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert rows
    words = ("run", "status", "tensorrt_version", "device", "cuda_graph")
    figures = ("throughput_qps", "gpu_compute_median_ms", "gpu_compute_p99_ms")
    for name in {row["file"] for row in rows}:
        path = REAL / name
        runs = read(tmp_path, SAVED[form](path.read_text()) if form in SAVED else path.read_bytes())
        for run, row in zip(runs, [row for row in rows if row["file"] == name], strict=True):
            assert [str(getattr(run, key)) for key in words] == [row[key] for key in words]
            expected = [float(row[key]) if row[key] else None for key in figures]
            assert [getattr(run, key) for key in figures] == expected
            assert not (run.cut_off or run.capture_failed)
