"""What a kernel does while the chapter before its own still runs. It never touches the GPU."""

import gc
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import labkit
from labkit.batch.catalogue import Notebook
from labkit.machine.board import Board

LEAST_CORES = 4
_SETS_VARIABLE = re.compile(r"\benviron\b|putenv|%env|%set_env|dotenv")


def helps(chapter: Notebook, board: Board) -> bool:
    """A second kernel takes most of a GiB, and must not take a core from one that is timing.

    A notebook that sets environment variables may need them in place before torch is imported.
    """
    code, cores = "\n".join(chapter.code), len(os.sched_getaffinity(0))
    has_room = board.room_gib >= 8 and cores >= LEAST_CORES
    return has_room and "import torch" in code and not _SETS_VARIABLE.search(code)


def load_ipython_extension(_: object) -> None:
    gc.disable()  # Imports make a million objects that stay. Every collection would visit them all.
    with suppress(Exception):  # The cell that needs what is broken will report it.
        import torch

        for name in dir(labkit):
            getattr(labkit, name)
        with tempfile.TemporaryDirectory() as scratch:  # The first export imports as much again.
            example, path = {"input": torch.ones(1)}, Path(scratch, "first.onnx")
            labkit.export_onnx(torch.nn.ReLU().eval(), example, path, check=False)
    gc.collect()
    gc.freeze()
    gc.enable()
