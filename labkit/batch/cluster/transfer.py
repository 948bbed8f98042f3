"""A folder's files as values that Ray can carry."""

import os
from contextlib import suppress
from pathlib import Path

from labkit.errors import UsageError
from labkit.files import replacing

Files = dict[str, bytes]
"""By their paths inside a folder."""
Listing = dict[str, tuple[int, int]]
"""Each file's size and time of change."""


def listing(folder: Path) -> Listing:
    """Without the files that are still being written."""
    found = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names if not name.endswith(".partial")):
            with suppress(FileNotFoundError):
                stat = file.stat()
                found[str(file.relative_to(folder))] = stat.st_size, stat.st_mtime_ns
    return found


def unpack(files: Files, folder: Path) -> None:
    """In reverse order of their names, which leaves a run's journal for the last."""
    for name in sorted(files, reverse=True):
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{name!r} leads out of {folder}, so it was not written")
        with replacing(folder / name) as scratch:
            scratch.write_bytes(files[name])
