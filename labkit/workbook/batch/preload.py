"""What a kernel does while the chapter before its own still runs. It never touches the GPU."""

import gc
import json
import multiprocessing.forkserver
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from IPython.utils.capture import capture_output

import labkit
from labkit.base.machine.board import Board
from labkit.base.worker import Worker, serve
from labkit.workbook.batch.catalogue import Notebook
from labkit.workbook.session import RUN_VARIABLE, Session

LEAST_CORES = 4
_USES_STACK = re.compile(r"^import (torch|onnx)\b", re.MULTILINE)
_SETS_VARIABLE = re.compile(r"\benviron\b|putenv|%env|%set_env|dotenv")


def helps(chapter: Notebook, board: Board) -> bool:
    """It takes a GiB more, and must not take its cores from a chapter that is timing.

    A notebook that sets environment variables may need them in place before torch is imported.
    """
    code = "\n".join(chapter.code)
    able = board.room_gib >= 8 and _cores() >= LEAST_CORES and not board.lacks("torch")
    return able and bool(_USES_STACK.search(code)) and not _SETS_VARIABLE.search(code)


def has_room_to_spare() -> bool:
    """Enough for two kernels to run their early cells, and a compiler, beside a timing."""
    return _cores() >= 16 and psutil.virtual_memory().available >= 16 << 30


def early_cells(chapter: Notebook) -> list[str]:
    """Those that may run ahead of their turn, while all parameters have their defaults."""
    tags = {"parameters", "early"}
    return [c.source for c in chapter.content.cells if tags & set(c.metadata.get("tags", ()))]


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def load_ipython_extension(shell: Any) -> None:
    gc.disable()  # Imports make a million objects that stay. Every collection would visit them all.
    with suppress(Exception):  # The cell that needs what is broken will report it.
        import torch

        for name in dir(labkit):
            getattr(labkit, name)
        # Two cores stay free for the next kernel, or all threads would wait for the one there.
        torch.set_num_threads(min(torch.get_num_threads(), max(1, _cores() - 2)))
        with tempfile.TemporaryDirectory() as scratch:  # The first export imports as much again.
            example, path = {"input": torch.ones(1)}, Path(scratch, "first.onnx")
            labkit.export_onnx(torch.nn.ReLU().eval(), example, path, check=False)
        start_fork_server()
        Worker.launcher = Fork
    gc.collect()
    gc.freeze()
    gc.enable()
    run = json.loads(os.environ[RUN_VARIABLE])
    if run["early"]:
        _run_early(shell, run["early"], Path(run["folder"], f"{run['chapter']}.json"))


def _run_early(shell: Any, cells: list[str], record: Path) -> None:
    """On one thread, until one raises or the `record` appears, which begins the chapter's turn.

    A cell that has run only shows its output then.
    """
    import torch

    outputs, threads = {}, torch.get_num_threads()
    torch.set_num_threads(1)
    with (
        patch.dict(os.environ, OMP_NUM_THREADS="1"),  # For ONNX Runtime.
        patch.object(torch.cuda, "is_available", lambda: False),  # An optimiser would open it.
        patch.object(Session, "waiting", True),
        shell.display_trap,
    ):
        for source in cells:
            with capture_output() as output:
                if record.exists() or not shell.run_cell(source).success:
                    break
            outputs[source.strip()] = output
    torch.set_num_threads(threads)

    def shown_if_run(lines: list[str]) -> list[str]:
        source = "".join(lines).strip()
        return [f"_early_outputs[{source!r}].show()\n"] if source in outputs else lines

    shell.user_ns["_early_outputs"] = outputs
    shell.input_transformers_cleanup.append(shown_if_run)


def start_fork_server() -> None:
    """It imports what this process has of labkit, and never starts CUDA or loads TensorRT."""
    multiprocessing.set_forkserver_preload([m for m in sys.modules if m.startswith("labkit.")])
    here = Path.cwd()
    os.chdir("/")  # A user's onnx.py in the current folder would hide the package.
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.chdir(here)


class Fork(ForkServerProcess):
    """A worker that is ready at once. It is for kernels only, since a script would be run again."""

    def __init__(self, line: Connection, log: Path, variables: Mapping[str, str], *_: str) -> None:
        super().__init__(target=_serve, args=(line, log, variables))
        self.start()

    def wait(self) -> int | None:
        self.join()
        return self.exitcode


def _serve(line: Connection, log: Path, variables: Mapping[str, str]) -> None:
    os.chdir(log.parent)
    os.environ.update(variables)  # One that a library reads on import comes too late.
    tempfile.tempdir = None
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    serve(line, os.getppid())
