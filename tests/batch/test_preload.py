"""A chapter's kernel starts while the one before it runs, where the machine has room for that."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import nbformat
import psutil
import pytest
from boards import ORIN_NANO, RTX_5060_TI
from commands import environment, finish, records, wait_for, write_chapter

from labkit.base.machine.board import Torch
from labkit.workbook.batch import preload
from labkit.workbook.batch.catalogue import select_chapters

ON_ANY_MACHINE = (
    "from labkit.workbook.batch import preload; import os\n"
    "preload.helps = lambda chapter, _: chapter.name != '03_third' or os.path.exists('ahead')\n"
    "preload.has_room_to_spare = lambda: True\n"
    "from labkit.cli import main; main()"
)
FIRST = """
while not os.path.exists("ahead"):
    time.sleep(0.1)
assert not (lab.folder / "02_second.json").exists()
lab.measure("t", time.time())
lab.finish()
"""
EARLY = [
    "open('ahead', 'x').close()\nprint('printed')\n6 * 7",  # A second run would raise.
    "assert (lab.folder / '02_second.json').exists(), 'this one has to wait for its turn'",
]
SECOND = """
import json, psutil
from labkit.base.worker import Worker
first = json.loads((lab.folder / "01_first.json").read_text())["measurements"][-1]["value"]
assert psutil.Process().create_time() < first
assert "torch._dynamo" in sys.modules and not sys.modules["torch"].cuda.is_initialized()
with Worker({"OWN": "yes"}) as one, Worker() as other:
    asked = "[m for m in __import__('sys').modules if m in ('torch', 'tensorrt', 'tensorrt_rtx')]"
    assert one.call(eval, asked) == ["torch"]
    assert [each.call(os.getenv, "OWN") for each in (one, other)] == ["yes", None]
    assert one.call("tempfile:gettempdir") == one.call(os.getcwd) != other.call(os.getcwd)
    open("waiting", "w").close()
    one.call(time.sleep, 600)
"""


@pytest.mark.parametrize(
    ("code", "board", "cores", "expected"),
    [
        ("import torch", RTX_5060_TI, 8, True),
        ("import torch", RTX_5060_TI, 2, False),
        ("import torch", replace(ORIN_NANO, memory_gib=7.4), 6, False),
        ("import torch", replace(RTX_5060_TI, torch=Torch(error="it aborts")), 8, False),
        ("import torchless", RTX_5060_TI, 8, False),
        ("os.environ['OMP_NUM_THREADS'] = '1'\nimport torch", RTX_5060_TI, 8, False),
    ],
)
def test_who_starts_early(tmp_path, monkeypatch, code, board, cores, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    write_chapter(tmp_path, "01_mine", code)
    assert preload.helps(*select_chapters(tmp_path, []), board) == expected


def running(processes):
    return [each for each in processes if each.is_running() and each.status() != "zombie"]


@pytest.mark.slow
def test_an_early_kernel_is_ready_in_its_turn_and_ends_with_the_run(tmp_path):
    write_chapter(tmp_path, "01_first", FIRST)
    write_chapter(tmp_path, "02_second", SECOND)
    second = nbformat.read(tmp_path / "02_second.ipynb", 4)
    second.cells[3:3] = map(nbformat.v4.new_code_cell, EARLY)
    for cell in second.cells[1:5]:
        cell.metadata.tags = ["early"]
    nbformat.write(second, tmp_path / "02_second.ipynb")
    write_chapter(tmp_path, "03_third", "lab.finish()")
    with tempfile.TemporaryDirectory() as temporary:
        process = subprocess.Popen(
            [sys.executable, "-c", ON_ANY_MACHINE, "run", "--notebooks", ".", "--out", "run"],
            env=environment(TMPDIR=temporary),
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        wait_for(tmp_path / "waiting", process)
        family = psutil.Process(process.pid).children(recursive=True)
        assert sum("ipykernel_launcher" in each.cmdline() for each in family) == 2
        cleaners = [each for each in family if each.name() == "sh"]
        process.send_signal(signal.SIGINT)
        assert finish(process)[0] == 128 + signal.SIGINT
        assert not running(set(family) - set(cleaners))
        psutil.wait_procs(cleaners, timeout=60)  # Each outlives its folder's owner by a second.
        assert not running(cleaners)
        assert not any(Path(temporary).iterdir())
    statuses = {name: record["status"] for name, record in records(tmp_path / "run").items()}
    assert statuses == {"01_first": "passed", "02_second": "failed"}
    printed, value = nbformat.read(tmp_path / "run/02_second.ipynb", 4).cells[3].outputs
    assert (printed.text, value.data["text/plain"]) == ("printed\n", "42")
