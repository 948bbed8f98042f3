"""Running a function in another process, where a native library is free to crash or hang.

Each process that waits has a file, whose modification time is that of the last sign of progress.
Child processes inherit the names of all these files, so one build step reaches every waiter.
"""

import importlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from labkit.base.files import IN_CHECKOUT, ROOT, WORKBOOK_VARIABLE, scratch_folder, workbook
from labkit.base.redaction import hide
from labkit.errors import CrashError, HangError, LabkitError, RunError, summary

_VARIABLE = "LABKIT_HEARTBEATS"
Result = TypeVar("Result")
_PATH_LISTS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_PATHS = (
    *("LABKIT_CACHE", "LABKIT_PLUGIN", "LABKIT_TENSORRT_HEADERS", WORKBOOK_VARIABLE),
    *("CUDACXX", "CUDA_CACHE_PATH", "TMPDIR", "XDG_CACHE_HOME"),
)


def beat(quiet_for: float = 0) -> None:
    """There is progress, and the next sign of it may take this many seconds more than usual."""
    for file in os.environ.get(_VARIABLE, "").splitlines():
        with suppress(OSError):  # Whoever was waiting has gone.
            os.utime(file, (0, time.monotonic() + quiet_for))


class Heartbeat:
    """The waiting side. Start the work with `variables` in its environment."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "heartbeat"
        self.variables = {_VARIABLE: f"{self._file}\n{os.environ.get(_VARIABLE, '')}"}
        self._file.touch()
        self.restart()

    def restart(self) -> None:
        os.utime(self._file, (0, time.monotonic()))

    def silent_for(self) -> float:
        return time.monotonic() - self._file.stat().st_mtime


def start_module(
    module: str, *arguments: object, log: Path = Path(os.devnull), **options: Any
) -> subprocess.Popen[bytes]:
    """`python -m`, with this labkit at hand and its output in `log`. `options` are Popen's."""
    with log.open("wb") as output:
        # A user's onnx.py in the current folder would hide the package.
        usual: dict[str, Any] = {"cwd": "/", "env": child_environment()}
        usual |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.Popen(command, **usual | options)


def launch(
    line: Connection, log: Path, environment: Mapping[str, str], *modules: str
) -> subprocess.Popen[bytes]:
    arguments = line.fileno(), os.getpid(), *modules
    options = {"pass_fds": [line.fileno()], "cwd": log.parent, "env": environment}
    return start_module(__name__, *arguments, log=log, **options)


class Worker(AbstractContextManager["Worker"]):
    """One child process. It starts at the first call, and again after a crash or `stop()`.

    `variables` add to this process's environment. `timeout` is the seconds that a call may go
    without progress, such as a step of a build.
    """

    launcher: Callable[..., Any] = staticmethod(launch)

    def __init__(self, variables: Mapping[str, str] | None = None, timeout: float = 3600) -> None:
        self.timeout, self._variables = timeout, variables or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._held = ExitStack()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(
        self, function: Callable[..., Result] | str, *arguments: Any, timeout: float | None = None
    ) -> Result:
        """Give the function as "module:name" to keep its imports out of this process.

        labkit's own errors come back as they are, and any other as a `RunError`.
        """
        earlier = self._log.stat().st_size if self._process else 0
        process, timeout = self.start(), timeout or self.timeout
        try:
            self._line.send(list(map(os.path.abspath, sys.path)))
            # Not send(), with which torch would hand tensors over in shared memory.
            self._line.send_bytes(pickle.dumps((function, arguments)))
            self._heartbeat.restart()
            while not self._line.poll(min(timeout, 1)):
                if self._heartbeat.silent_for() >= timeout:
                    raise HangError(f"it gave no answer in {timeout:g} s, and made no progress")
            result, error = self._line.recv()
        except (EOFError, ConnectionError):
            code, said = process.wait(), last_line(self._log, earlier)
            self.stop()
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            saying = f", saying: {said}" if said else ""
            raise CrashError(f"it took the process down ({ending}){saying}") from None
        except BaseException:
            self.stop()
            raise
        finally:
            beat()
        if error is not None:
            raise error
        return result

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """For the length of the block, a silent call is given no more than this."""
        usual, self.timeout = self.timeout, min(self.timeout, seconds)
        try:
            yield
        finally:
            self.timeout = usual

    def stop(self) -> None:
        """End the process, and remove its temporary files."""
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None
        self._held.close()

    def start(self, *modules: str) -> subprocess.Popen[bytes]:
        """Start unless it runs, and import these modules there while this process works on."""
        if self._process:
            return self._process
        scratch = self._held.enter_context(scratch_folder())
        self._log, (ours, theirs) = scratch / "log", Pipe()
        self._line = self._held.enter_context(ours)
        self._heartbeat = Heartbeat(scratch)
        own = {"TMPDIR": str(scratch), **self._heartbeat.variables, **self._variables}
        self._log.touch()
        with theirs:
            self._process = Worker.launcher(theirs, self._log, child_environment() | own, *modules)
        return self._process


def child_environment() -> dict[str, str]:
    """This process's environment, with this labkit and workbook at hand in any folder."""
    variables = {**os.environ, WORKBOOK_VARIABLE: str(workbook())}
    if IN_CHECKOUT:  # site-packages stays off PYTHONPATH, where it would hide the standard library.
        variables["PYTHONPATH"] = f"{variables.get('PYTHONPATH', '')}{os.pathsep}{ROOT}"
    return absolute_paths(variables)


def absolute_paths(environment: Mapping[str, str]) -> dict[str, str]:
    variables = dict(environment)
    for name in filter(variables.get, (*_PATHS, *_PATH_LISTS)):
        paths = variables[name].split(os.pathsep) if name in _PATH_LISTS else [variables[name]]
        whole = (str(Path(path).expanduser().absolute()) for path in paths if path)
        variables[name] = os.pathsep.join(dict.fromkeys(whole))
    return variables


def last_line(log: Path, start: int = 0) -> str:
    """The last that a process wrote before it died, from byte `start` on."""
    line = log.read_bytes()[start:].decode(errors="replace").strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, hide(line).strip()))[:300]


def serve(line: Connection, parent: int, *modules: str) -> None:
    """Be a worker, until that process ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and then stops this.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(Exception):  # The call that needs the module will report it.
        list(map(importlib.import_module, modules))
    while True:
        sys.path += [entry for entry in line.recv() if entry not in sys.path]
        question = line.recv_bytes()
        try:
            function, arguments = pickle.loads(question)
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            answer = pickle.dumps((function(*arguments), None))
        except Exception as error:
            ours = isinstance(error, LabkitError | OSError)
            answer = pickle.dumps((None, error if ours else RunError(summary(error))))
        line.send_bytes(answer)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]), *sys.argv[3:])
