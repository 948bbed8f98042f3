"""What TensorRT learns the slow way, kept in a file for the next process.

Full TensorRT times kernels while it builds, and remembers the winners in a timing cache.
TensorRT-RTX compiles kernels when a context is made, and keeps them in a runtime cache.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.base.files import StrPath, cache_dir, digest, replacing, user_path
from labkit.engine.backend import Log, backend
from labkit.engine.store import gpu_label
from labkit.errors import BuildError, CacheWarning, RunError, UsageError


class CacheFile:
    """TensorRT's bytes behind two lines: the kind of cache, then its maker and their hash.

    The bytes steer or are GPU code, so TensorRT sees only those that it wrote on such a GPU.
    """

    def __init__(self, path: StrPath, kind: str) -> None:
        self.path, self.kind = user_path(path), kind
        self._title = f"labkit {kind} cache\n".encode()
        self._stored = b""

    def read(self) -> bytes:
        """The cache, or nothing if it is absent, damaged or foreign. Any other file is an error."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise UsageError(f"cannot read the cache {self.path}: {error.strerror}") from error
        if not self._title.startswith(content[: len(self._title)]):
            raise UsageError(
                f"{self.path} is not a labkit {self.kind} cache, and would be overwritten. "
                "Delete it, or choose another name."
            )
        header, _, blob = content[len(self._title) :].partition(b"\n")
        if header == self._header(blob):
            self._stored = blob
        elif content:
            self.discard("it is damaged, or from another GPU or release")
        return self._stored

    def discard(self, reason: str) -> None:
        self._stored = b""
        message = f"starting the {self.kind} cache {self.path} anew: {reason}"
        warnings.warn(message, CacheWarning, stacklevel=2)

    def write(self, blob: bytes) -> None:
        """Replace the file whole. A failure is a warning, since the work itself has succeeded."""
        if blob == self._stored:
            return
        try:
            with replacing(self.path) as scratch:
                scratch.write_bytes(self._title + self._header(blob) + b"\n" + blob)
        except OSError as error:
            warnings.warn(f"cannot write {self.path}: {error.strerror}", CacheWarning, stacklevel=2)
        else:
            self._stored = blob

    def _header(self, blob: bytes) -> bytes:
        maker = f"{backend().label} on {gpu_label() or 'no GPU'}"
        return json.dumps([maker, hashlib.sha256(blob).hexdigest()]).encode()


def usable_cache(path: StrPath | None, kind: str) -> CacheFile | None:
    """The file, if one was asked for and this release has that kind of cache.

    The other kind is passed over, so that one script can ask for both and serve every release.
    """
    if path is None or kind != backend().cache_kind:
        return None
    return CacheFile(path, kind)


def shared_timings() -> CacheFile | None:
    """The timing cache of every build on this kind of GPU that does not name another."""
    key = digest([backend().label, gpu_label()])[:16]
    return usable_cache(cache_dir() / "timings" / key, "timing")


@contextmanager
def timing_cache_on(config: Any, file: CacheFile | None) -> Iterator[None]:
    """Give the build inside the block this timing cache, and store what it adds."""
    if file is None:
        yield
        return

    def attach(blob: bytes) -> Any:
        cache = config.create_timing_cache(blob)
        return cache if cache is not None and config.set_timing_cache(cache, False) else None

    stored, log = file.read(), Log()
    cache = attach(stored)  # TensorRT does not own it, so the name holds it through the build.
    if cache is None and stored:
        file.discard(log.first_error())
        cache = attach(b"")
    if cache is None:
        raise BuildError(f"{backend().label} cannot make a timing cache: {log.last_error()}")
    yield
    file.write(bytes(config.get_timing_cache().serialize()))


class RuntimeCache:
    """The kernels compiled for one engine. Contexts made with `new_config()` use and extend them.

    `warm` says whether the file gave any.
    """

    def __init__(self, engine: Any, file: CacheFile) -> None:
        log, self._file = Log(), file
        self._maker = engine.create_runtime_config()
        self._raw = self._maker.create_runtime_cache()
        self._engine = engine  # Set after those two, so that it is freed after them.
        stored = file.read()
        self.warm = bool(stored) and bool(self._raw.deserialize(stored))
        if stored and not self.warm:
            file.discard(log.first_error())
            self._raw.reset()

    def new_config(self) -> Any:
        log, config = Log(), self._engine.create_runtime_config()
        if not config.set_runtime_cache(self._raw):
            raise RunError(f"TensorRT's set_runtime_cache failed: {log.last_error()}")
        return config

    def save(self) -> None:
        """Write the file, if there is anything new."""
        self._file.write(bytes(self._raw.serialize()))
