"""Executing one notebook through papermill, in a new kernel of this very interpreter."""

import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from labkit.errors import summary
from labkit.files import replacing
from labkit.probe import child_environment

INTERRUPTED = "interrupted"

# Failures go into the record; papermill need not print them as well.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def execute(
    source: Path,
    destination: Path,
    parameters: Mapping[str, Any],
    *,
    variables: Mapping[str, str],
    cwd: Path,
    timeout: int,
    on_cell: Callable[[int, int], None],
) -> str | None:
    """Run the notebook and save it however far it gets. Returns why it stopped early, if it did.

    `timeout` is the seconds that one cell may take. `on_cell` gets the cell's index and the count.
    """
    notebook = nbformat.reads(source.read_text(encoding="utf-8-sig"), as_version=4)
    count = len(notebook.cells) + bool(parameters)
    native_log = cwd / "kernel.log"
    reached = 0

    def cell_started(cell_index: int, **_: Any) -> None:
        nonlocal reached
        reached = cell_index
        on_cell(cell_index, count)

    with native_log.open("wb") as log, replacing(destination) as output:

        class Kernels(AsyncKernelManager):
            # An installed kernel named python3 may belong to any other environment.
            kernel_spec = KernelSpec(
                argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
                language="python",
            )

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                environment = {**child_environment(), **variables}
                await super().start_kernel(
                    **{**options, "env": environment, "cwd": cwd, "stdout": log, "stderr": log}
                )

        draft = cwd / "executed.ipynb"
        try:
            papermill.execute_notebook(
                notebook,
                os.fspath(draft),
                dict(parameters),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                start_timeout=120,
                execution_timeout=timeout,
                kernel_manager_class=Kernels,
                shutdown_kernel="immediate",
                on_cell_start=cell_started,
            )
            failure = None
        except papermill.PapermillExecutionError as error:
            failure = f"cell {error.cell_index + 1} raised {error.ename}: {error.evalue}"
        except CellTimeoutError:
            failure = f"cell {reached + 1} was stopped after {timeout} s; --timeout allows more"
        except DeadKernelError:
            failure = f"the kernel died in cell {reached + 1}. {_last_words(native_log)}".strip()
        except KeyboardInterrupt:
            failure = INTERRUPTED
        except RuntimeError as error:
            failure = f"the kernel failed: {summary(error)}. {_last_words(native_log)}".strip()
        output.write_bytes((draft if draft.exists() else source).read_bytes())
    return failure


def _last_words(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return f"Its last output: {re.sub(r'[^ -~]', '', lines[-1])[:300]}" if lines else ""
