"""Sparing each kernel the compiling of torch, where it was installed without .pyc files."""

import importlib.util
import os
import resource
import shutil
import sys
from pathlib import Path

from labkit.files import cache_dir

_ROOM = 1 << 30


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
