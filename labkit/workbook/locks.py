"""Keeping two runs apart. The system frees these locks when their process ends, however it does."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from labkit.errors import UsageError
from labkit.files import cache_dir


@contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    def refuse() -> None:
        raise UsageError(f"{folder} is in use by another run. Wait for it, or give another folder.")

    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a new or empty folder.")
    with _locked(folder, when_taken=refuse):
        yield


@contextmanager
def own_gpu(name: str, say: Callable[[str], None]) -> Iterator[None]:
    """Runs on one GPU take turns, because each would slow what the other times."""
    message = "Waiting for another run to finish with this GPU. --gpu chooses another."
    with _locked(cache_dir() / "gpus" / name, when_taken=lambda: say(message)):
        yield


@contextmanager
def _locked(folder: Path, when_taken: Callable[[], None]) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            when_taken()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
