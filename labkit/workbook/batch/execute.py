"""Executing one notebook through papermill."""

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from papermill.translators import translate_parameters

from labkit.base.files import user_path, write_text
from labkit.base.redaction import hide, hide_parameter, secrets_in
from labkit.errors import summary
from labkit.workbook.batch.kernel import Kernel

# Failures go into the record; papermill need not print them as well.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def execute(
    source: nbformat.NotebookNode,
    destination: Path,
    parameters: Mapping[str, Any],
    *,
    kernel: Kernel,
    timeout: int,
    on_cell: Callable[[int, int], None],
) -> str | None:
    """Run the notebook and save it however far it gets. Returns why it stopped early, if it did.

    The kernel is ended once a cell has made no progress for `timeout` seconds. `on_cell` gets
    the cell's index and the count.
    """
    notebook, homes = deepcopy(source), from_home(parameters)
    count = len(notebook.cells) + bool(parameters)
    draft, heartbeat = kernel.watchdog.scratch / "executed.ipynb", kernel.heartbeat
    reached: list[nbformat.NotebookNode] = []
    ended, stuck = threading.Event(), threading.Event()

    def watch() -> None:
        while not ended.wait(0.5):
            if reached and heartbeat.silent_for() > timeout:
                stuck.set()
                kernel.watchdog.kill_now()

    def cell_started(cell: nbformat.NotebookNode, cell_index: int) -> None:
        heartbeat.restart()
        reached.append(cell)
        on_cell(cell_index, count)

    failure = None
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        papermill.execute_notebook(
            notebook,
            os.fspath(draft),
            {name: homes.get(str(value), value) for name, value in parameters.items()},
            kernel_name="python3",
            language="python",
            progress_bar=False,
            request_save_on_cell_execute=False,  # Each save validates the whole notebook.
            start_timeout=max(120, timeout),  # It may still be at its early cells.
            kernel_manager_class=kernel.manager_class(),
            shutdown_kernel="immediate",
            on_cell_start=cell_started,
        )
    except papermill.PapermillExecutionError as error:
        failure = f"cell {error.cell_index + 1} raised {error.ename}: {error.evalue}"
    except DeadKernelError:
        failure = f"the kernel died in cell {len(reached)}. {kernel.last_words()}".strip()
    except RuntimeError as error:
        failure = f"the kernel failed: {summary(error)}. {kernel.last_words()}".strip()
    except OSError as error:  # The draft stands for the destination, and is gone with the run.
        raise OSError(error.errno, error.strerror, error.filename or str(destination)) from error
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
    if any(secrets_in("", parameters)):
        text = _without_secrets(text, parameters)
    for pair in homes.items():  # The saved notebook has each path as it was given.
        typed, whole = (json.dumps(path, ensure_ascii=False)[1:-1] for path in pair)
        text = text.replace(whole, typed)
    write_text(destination, text)
    return hide(failure, parameters)


def _without_secrets(text: str, parameters: Mapping[str, Any]) -> str:
    notebook, shown = nbformat.reads(text, 4), hide_parameter("", parameters)
    notebook.metadata.setdefault("papermill", {})["parameters"] = shown
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", ()):
            cell.source = translate_parameters("python3", "python", shown)
        for output in cell.get("outputs", ()):
            for part in output.keys() - {"output_type", "name"}:
                output[part] = hide(output[part], parameters)
    return nbformat.writes(notebook)


def from_home(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The values that start with ~/, and what a shell would have made of each."""
    return {v: str(user_path(v)) for v in map(str, parameters.values()) if v.startswith("~/")}
