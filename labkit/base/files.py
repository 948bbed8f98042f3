"""Where labkit keeps its files, and writing them so that nothing is lost or left behind."""

import atexit
import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from labkit.errors import UsageError

StrPath = str | os.PathLike[str]

ROOT = Path(__file__).resolve().parents[2]
"""The folder that holds the package: a checkout, or site-packages."""
IN_CHECKOUT = not (ROOT / "labkit" / "shipped").is_dir()
SHIPPED = ROOT if IN_CHECKOUT else ROOT / "labkit" / "shipped"
"""The notebooks/, data/ and plugin/ that came with this labkit."""
WORKBOOK_VARIABLE = "LABKIT_WORKBOOK"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_PARTIAL = ".{}.partial"
# Its input ends when this process does. The second removal is for a worker's last writes.
_CLEANER = 'trap "" HUP INT QUIT TERM; read _; rm -rf "$0"; exec 2>&-; sleep 1; rm -rf "$0"'


def user_path(path: StrPath) -> Path:
    """With ~ expanded. Unlike Path.expanduser, it leaves a name such as ~backup.onnx alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def find_workbook(start: Path | None = None) -> Path | None:
    """The checkout, or the folder from labkit init, that `start` or the current folder is in."""
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        if all(map(os.path.exists, (folder / "notebooks", folder / "data" / "published.json"))):
            return folder
    return None


def workbook() -> Path:
    """Whose notebooks, data and plugin sources are in use."""
    if chosen := os.environ.get(WORKBOOK_VARIABLE):
        return Path(chosen).expanduser()
    return find_workbook() or SHIPPED


def workbook_part(name: str) -> Path:
    """A file or folder of that workbook; the shipped one, if the user has deleted theirs."""
    own = workbook() / name
    return own if own.exists() else SHIPPED / name


def cache_dir() -> Path:
    if chosen := os.environ.get("LABKIT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "labkit"


def read_data(name: str) -> Any:
    """One of the JSON files in data/."""
    path = workbook_part(f"data/{name}")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(_PARTIAL.format(uuid.uuid4().hex))
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:  # A failed write names no file, or else the scratch one.
        if error.errno and str(scratch) in (str(error.filename or scratch), error.filename2):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def partial_files(folder: Path) -> list[Path]:
    """What `replacing` is writing in `folder`, or was when its process was killed."""
    return list(folder.glob(_PARTIAL.format("[0-9a-f]" * 32)))


@contextmanager
def own_folder(folder: Path, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Lock a folder until the block or the process ends.

    One that another process holds is refused, or with `waiting` waited for, after calling that.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting is None:
                raise UsageError(
                    f"{folder} is in use by another run. Wait for it, or give another folder."
                ) from None
            waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def strict_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def sha256(*paths: Path) -> str:
    hashed = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hashed.update(block)
    return hashed.hexdigest()


def digest(value: Any) -> str:
    """A hash of plain data, for a name or a key that changes whenever the data does."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that only its owner can read.

    A signal handler would not do: a library must leave those to its caller, and none sees SIGKILL.
    """
    # Hosts may share a TMPDIR without sharing its locks.
    prefix = f"labkit-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        _remove_if_abandoned(other)
    with ExitStack() as held:
        made = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        folder = Path(made.name).absolute()
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        held.enter_context(cleaner)
        held.callback(cleaner.kill)
        held.enter_context(made)
        lock = held.enter_context(_opened(folder))
        with suppress(OSError):  # Where there are no locks, no folder is taken for abandoned.
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield folder


@cache
def process_folder() -> Path:
    """A scratch folder that lasts as long as this process."""
    held = ExitStack()
    folder = held.enter_context(scratch_folder())
    atexit.register(held.close)
    return folder


def _remove_if_abandoned(folder: Path) -> None:
    """As after a power cut. An empty one may be so new that it is not yet locked."""
    with suppress(OSError), _opened(folder) as lock:
        if os.fstat(lock).st_uid == os.getuid() and any(folder.iterdir()):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
