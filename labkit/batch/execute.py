"""Executing one notebook through papermill, in a new kernel of this very interpreter."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from labkit.batch.catalogue import read_notebook
from labkit.errors import summary
from labkit.files import cache_dir, write_text
from labkit.isolate import child_environment, last_line

_LONGEST_SOCKET_PATH = 100

# Failures go into the record; papermill need not print them as well.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def execute(
    source: Path,
    destination: Path,
    parameters: Mapping[str, Any],
    *,
    variables: Mapping[str, str],
    scratch: Path,
    timeout: int,
    on_cell: Callable[[int, int], None],
) -> str | None:
    """Run the notebook and save it however far it gets. Returns why it stopped early, if it did.

    The kernel works in the current folder, so a relative path means what the user meant by it.
    `timeout` is the seconds that one cell may take. `on_cell` gets the cell's index and the count.
    """
    notebook = read_notebook(source)
    count = len(notebook.cells) + bool(parameters)
    native_log, draft = scratch / "kernel.log", scratch / "executed.ipynb"
    reached: list[nbformat.NotebookNode] = []

    def cell_started(cell: nbformat.NotebookNode, cell_index: int) -> None:
        reached.append(cell)
        on_cell(cell_index, count)

    failure = None
    with native_log.open("wb") as log:
        try:
            papermill.execute_notebook(
                notebook,
                os.fspath(draft),
                dict(parameters),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,  # Each save validates the whole notebook.
                start_timeout=120,
                execution_timeout=timeout,
                kernel_manager_class=_kernels(variables, scratch, log),
                shutdown_kernel="immediate",
                on_cell_start=cell_started,
            )
        except papermill.PapermillExecutionError as error:
            failure = f"cell {error.cell_index + 1} raised {error.ename}: {error.evalue}"
        except CellTimeoutError:
            failure = f"cell {len(reached)} was stopped after {timeout} s; --timeout allows more"
        except DeadKernelError:
            failure = f"the kernel died in cell {len(reached)}. {_last_words(native_log)}".strip()
        except RuntimeError as error:
            failure = f"the kernel failed: {summary(error)}. {_last_words(native_log)}".strip()
    if draft.exists():
        write_text(destination, draft.read_text(encoding="utf-8"))
    else:  # papermill saves nothing of a kernel that has died or hung.
        injected = sum("injected-parameters" in cell.metadata.get("tags", ()) for cell in reached)
        notebook.cells[: len(reached) - injected] = reached
        write_text(destination, nbformat.writes(notebook))
    return failure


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
