"""Executing one notebook through papermill, in a new kernel of this very interpreter."""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import IO, Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient.exceptions import DeadKernelError

from labkit.batch import crash, reads
from labkit.errors import summary
from labkit.files import cache_dir, user_path, write_text
from labkit.heartbeat import Heartbeat
from labkit.isolate import child_environment, last_line

_LONGEST_SOCKET_PATH = 100

# Failures go into the record; papermill need not print them as well.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def execute(
    source: nbformat.NotebookNode,
    destination: Path,
    parameters: Mapping[str, Any],
    *,
    variables: Mapping[str, str],
    scratch: Path,
    timeout: int,
    kill: Callable[[], None],
    on_cell: Callable[[int, int], None],
) -> str | None:
    """Run the notebook and save it however far it gets. Returns why it stopped early, if it did.

    The kernel works in the current folder, so a relative path means what the user meant by it.
    `kill` ends the kernel once a cell has made no progress for `timeout` seconds. `on_cell` gets
    the cell's index and the count.
    """
    notebook, homes = deepcopy(source), from_home(parameters)
    count = len(notebook.cells) + bool(parameters)
    native_log, draft = scratch / "kernel.log", scratch / "executed.ipynb"
    reached: list[nbformat.NotebookNode] = []

    heartbeat, ended, stuck = Heartbeat(scratch), threading.Event(), threading.Event()

    (crash_log := scratch / "crash.log").touch()
    variables = {**variables, **heartbeat.variables, crash.LOG_VARIABLE: str(crash_log)}

    def watch() -> None:
        while not ended.wait(0.5):
            if reached and heartbeat.silent_for() > timeout:
                stuck.set()
                kill()

    def cell_started(cell: nbformat.NotebookNode, cell_index: int) -> None:
        heartbeat.restart()
        reached.append(cell)
        on_cell(cell_index, count)

    failure = None
    with native_log.open("wb") as log:
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            papermill.execute_notebook(
                notebook,
                os.fspath(draft),
                {name: homes.get(str(value), value) for name, value in parameters.items()},
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,  # Each save validates the whole notebook.
                start_timeout=120,
                kernel_manager_class=_kernels(variables, scratch, log),
                shutdown_kernel="immediate",
                on_cell_start=cell_started,
            )
        except papermill.PapermillExecutionError as error:
            failure = f"cell {error.cell_index + 1} raised {error.ename}: {error.evalue}"
        except DeadKernelError:
            said = crash.describe(crash_log) + _last_words(native_log)
            failure = f"the kernel died in cell {len(reached)}. {said}".strip()
        except RuntimeError as error:
            failure = f"the kernel failed: {summary(error)}. {_last_words(native_log)}".strip()
        except OSError as error:  # The draft stands for the destination, and is gone with the run.
            raise OSError(
                error.errno, error.strerror, error.filename or str(destination)
            ) from error
        finally:
            ended.set()
            watcher.join()
    if failure and stuck.is_set():
        failure = f"cell {len(reached)} was stopped after {timeout} s without progress"
        failure += "; --timeout allows more"
    if draft.exists():
        text = draft.read_text(encoding="utf-8")
    else:  # papermill saves nothing of a kernel that has died or hung.
        injected = sum("injected-parameters" in cell.metadata.get("tags", ()) for cell in reached)
        notebook.cells[: len(reached) - injected] = reached
        text = nbformat.writes(notebook)
    for pair in homes.items():  # The saved notebook has each path as it was given.
        typed, whole = (json.dumps(path, ensure_ascii=False)[1:-1] for path in pair)
        text = text.replace(whole, typed)
    write_text(destination, text)
    return failure


def from_home(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The values that start with ~/, and what a shell would have made of each."""
    return {v: str(user_path(v)) for v in map(str, parameters.values()) if v.startswith("~/")}


def _kernels(variables: Mapping[str, str], scratch: Path, log: IO[bytes]) -> type:
    # torch.compile's cache would follow TMPDIR, and so be lost with each kernel.
    compiled = {"TORCHINDUCTOR_CACHE_DIR": str(cache_dir() / "inductor")}
    environment = {**compiled, **child_environment(), **variables}
    sockets = scratch / "socket"

    class Kernels(AsyncKernelManager):
        # An installed kernel named python3 may belong to any other environment. The current
        # folder stays off the import path, where a user's onnx.py would hide the package.
        kernel_spec = KernelSpec(
            argv=[
                *(sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"),
                "--InteractiveShellApp.ignore_cwd=True",
                *(f"--ext={module.__name__}" for module in (reads, crash)),
            ],
            language="python",
        )

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.connection_file = str(scratch / "connection.json")
            # A port is chosen seconds before the kernel takes it, and another run may come between.
            if len(os.fsencode(sockets)) <= _LONGEST_SOCKET_PATH:
                self.transport, self.ip, self.cache_ports = "ipc", str(sockets), False
            await super().start_kernel(
                **{**options, "env": environment, "stdout": log, "stderr": log}
            )

    return Kernels


def _last_words(log: Path) -> str:
    return f"Its last output: {said}" if (said := last_line(log)) else ""
