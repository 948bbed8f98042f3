"""The one way in which labkit runs something in another process."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from labkit import errors
from labkit.base.files import cache_dir, workbook
from labkit.base.machine.gpu import find_nvcc
from labkit.base.worker import Heartbeat, Worker, child_environment
from labkit.errors import CrashError, ParseError, RunError
from labkit.workbook.batch.preload import Fork


@pytest.mark.parametrize("forked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_worker_survives_a_crash_a_hang_and_an_error(forked, monkeypatch):
    if forked:
        monkeypatch.setattr(Worker, "launcher", Fork)
    with Worker() as worker:
        with pytest.raises(CrashError, match=r"took the process down \(Aborted\)"):
            worker.call("os:abort")
        first = worker.call(os.getpid)
        with pytest.raises(CrashError, match="no answer"):
            worker.call(time.sleep, 600, timeout=0.1)
        assert not psutil.pid_exists(first)
        with pytest.raises(RunError, match="ModuleNotFoundError"):
            worker.call("no_such_module:describe")


def test_a_slow_call_lives_as_long_as_it_makes_progress(tmp_path, monkeypatch):
    monkeypatch.setenv(*(outer := Heartbeat(tmp_path)).variables.popitem())
    slow = "from labkit.base.worker import beat, time\nfor _ in range(3): beat(60); time.sleep(1)"
    with Worker() as worker:
        worker.call(os.getpid)
        worker.call(exec, "from labkit.base.worker import beat; beat(60)")
        assert outer.silent_for() >= 0  # An answer ends the wait that was allowed.
        worker.call(exec, slow, timeout=2)
        with pytest.raises(CrashError, match="no progress"):
            worker.call(time.sleep, 600, timeout=0.1)


def test_arguments_and_variables_reach_the_worker_and_its_files_go_with_it():
    with Worker({"COLOUR": "blue"}) as worker:
        assert worker.call(json.loads, '{"a": 1}') == {"a": 1}
        assert worker.call(os.getenv, "COLOUR") == "blue"
        scratch = Path(worker.call("tempfile:mkdtemp"))
    assert not scratch.exists()


@pytest.mark.parametrize(
    "name",
    ["LABKIT_PLUGIN", "LABKIT_CACHE", "CUDACXX", "LABKIT_TENSORRT_HEADERS", "LABKIT_WORKBOOK"],
)
@pytest.mark.parametrize("spelling", ["here/it", "~/here/it"])
def test_a_relative_path_in_a_variable_means_the_same_in_the_worker(
    tmp_path, monkeypatch, name, spelling
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, spelling)
    with Worker() as worker:
        assert worker.call(os.getenv, name) == str(tmp_path / "here/it")


@pytest.mark.parametrize(
    "kind", [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
)
def test_every_error_can_leave_a_process(kind):
    copy = pickle.loads(pickle.dumps(kind("what happened")))
    assert (type(copy), str(copy)) == (kind, "what happened")


@pytest.mark.tensorrt
def test_the_parsers_refusals_can_leave_a_process(graph_file):
    import labkit

    with pytest.raises(ParseError) as raised:
        labkit.build_engine(graph_file("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }"))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.node, str(copy)) == ("make_y", str(raised.value))
    assert [refusal.node for refusal in copy.refusals] == ["make_y"]


def test_the_worker_ends_when_its_parent_is_killed(tmp_path):
    program = (
        "import os, time; from labkit.base.worker import Worker\n"
        "w = Worker(); print(w.call(os.getpid), flush=True)\n"
        "w.call(time.sleep, 600)"
    )
    parent = subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=child_environment(),
        stdout=subprocess.PIPE,
    )
    child = psutil.Process(int(parent.stdout.readline()))
    parent.send_signal(signal.SIGKILL)
    parent.communicate()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        pytest.fail("the worker outlived its parent")


def test_a_home_folder_in_a_variable_is_expanded_here_too(tmp_path, monkeypatch):
    (tmp_path / "it").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CUDACXX", "LABKIT_CACHE", "LABKIT_WORKBOOK"):
        monkeypatch.setenv(name, "~/it")
    assert find_nvcc() == cache_dir() == workbook() == tmp_path / "it"


def test_starting_a_worker_that_runs_leaves_no_second_process():
    with Worker() as worker:
        first = worker.call(os.getpid)
        assert worker.start("json").pid == first == worker.call(os.getpid)
