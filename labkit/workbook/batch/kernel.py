"""A chapter's kernel: starting it, early and with its bytecode compiled."""

import importlib.util
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from jupyter_core.utils import run_sync

from labkit.base.files import cache_dir
from labkit.base.worker import Heartbeat, child_environment, last_line
from labkit.workbook.batch import crash, preload, reads
from labkit.workbook.batch.watchdog import Watchdog

_ROOM = 1 << 30
_LONGEST_SOCKET_PATH = 100
_SLOW_TO_COMPILE = (
    *("ipykernel.kernelapp", "pandas", "matplotlib.figure", "sympy", "triton"),
    *("onnxscript.function_libs.torch_lib.ops", "torch._inductor.compile_fx", "torch.onnx"),
)


def keep_bytecode() -> None:
    """From now on this process and its children keep theirs in labkit's cache, if that helps."""
    torch = importlib.util.find_spec("torch")
    if sys.pycache_prefix or not (torch and torch.cached) or Path(torch.cached).exists():
        return
    if not sys.dont_write_bytecode and os.access(Path(torch.cached).parent.parent, os.W_OK):
        return  # Python will keep them in the usual place.
    folder = cache_dir() / "bytecode"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    # Before 3.12.8, Python keeps a .pyc that a full disk has cut short, and fails on it ever after.
    limited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
    if limited or shutil.disk_usage(folder).free < _ROOM:
        return
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(folder)
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if preload.has_room_to_spare() and not any(folder.rglob("torch")):
        for module in _SLOW_TO_COMPILE:  # The first chapters would compile them one by one.
            command, quiet = [sys.executable, "-c", f"import {module}"], subprocess.DEVNULL
            subprocess.Popen(command, cwd="/", env=child_environment(), stdout=quiet, stderr=quiet)


class _Manager(AsyncKernelManager):
    # An installed kernel named python3 may belong to any other environment. The current
    # folder stays off the import path, where a user's onnx.py would hide the package.
    kernel_spec = KernelSpec(
        argv=[
            *(sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"),
            *("--InteractiveShellApp.ignore_cwd=True", "--HistoryManager.hist_file=:memory:"),
        ],
        language="python",
    )


class Kernel:
    """It starts at once in the current folder, so a relative path means what the user meant by it.

    It ends with `watchdog`. With `preloaded`, it imports torch and labkit while it waits.
    """

    def __init__(self, variables: Mapping[str, str], watchdog: Watchdog, preloaded: bool) -> None:
        scratch = watchdog.scratch
        self.watchdog, self.heartbeat = watchdog, Heartbeat(scratch)
        self._output, self._crash_log = scratch / "kernel.log", scratch / "crash.log"
        self.reads_log = scratch / "reads.log"
        own = {**variables, **watchdog.variables, **self.heartbeat.variables}
        for module, file in ((crash, self._crash_log), (reads, self.reads_log)):
            file.touch()
            own[module.LOG_VARIABLE] = str(file)
        # torch.compile's cache would follow TMPDIR, and so be lost with each kernel.
        compiled = {"TORCHINDUCTOR_CACHE_DIR": str(cache_dir() / "inductor")}
        self._manager = manager = _Manager(connection_file=str(scratch / "connection.json"))
        # A port is chosen seconds before the kernel takes it, and another run may come between.
        sockets = scratch / "socket"
        if len(os.fsencode(sockets)) <= _LONGEST_SOCKET_PATH:
            manager.transport, manager.ip, manager.cache_ports = "ipc", str(sockets), False
        extensions = [reads, crash, preload] if preloaded else [reads, crash]
        with self._output.open("wb") as log:
            run_sync(manager.start_kernel)(
                extra_arguments=[f"--ext={module.__name__}" for module in extensions],
                env=compiled | child_environment() | own,
                stdout=log,
                stderr=log,
            )

    def manager_class(self) -> type:
        """For papermill, which shuts a kernel down only if it has made the manager itself."""
        return type("Started", (AsyncKernelManager,), {"__new__": lambda *_, **__: self._manager})

    def last_words(self) -> str:
        said = last_line(self._output)
        return crash.describe(self._crash_log) + (said and f"Its last output: {said}")
