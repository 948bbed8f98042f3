"""Compiling plugin/ into a library, and reading what code a library holds."""

import hashlib
import os
import re
import struct
import subprocess
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from labkit.base.files import StrPath, cache_dir, replacing, sha256, user_path, workbook_part
from labkit.base.machine.bootstrap.install import is_jetson
from labkit.base.machine.gpu import (
    Target,
    choose_target,
    current_gpu,
    describe_nvcc,
    driver,
    find_nvcc,
    install_command,
)
from labkit.engine.kernel.headers import Headers
from labkit.errors import CompileError, UnavailableError, UsageError

_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # The size of the entries follows.
_ENTRY = struct.Struct("<H2xIQ12xI")  # Kind, header size, code size and GPU generation.
_PTX, _NATIVE = 1, 2
SOURCES = workbook_part("plugin")
KERNEL_FILE, PLUGIN_FILE = "libgrid_sample_5d.so", "libgrid_sample_5d_plugin.so"
_COMPILE = ["-O3", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# The CUDA runtime is linked in, and hidden so that it cannot be taken for torch's. A device
# link is not needed, and in older toolkits it would add native code to a build of PTX alone.
_LINK = ["-shared", "-nodlink", "-cudadevrt=none", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]


def plugin_source(file: str, *names: str) -> str:
    """These functions or structs of plugin/src/<file>, each with its comment; with none, all."""
    path = workbook_part("plugin") / "src" / file
    if not path.is_file():
        raise UsageError(f"{path} is not a file")
    text, pieces = path.read_text(encoding="utf-8"), []
    for name in names:
        # In clang-format's layout, a body ends on its own line or at a brace with its indentation.
        above = r"(?:^ *(?://|template\b).*\n)*"
        word = re.escape(name)
        head = rf"^( *)(?:struct {word} |(?=\w)[^=;\n]*[ *&]{word}\([^;{{]*)\{{"
        found = re.search(rf"{above}{head}(?:.*\}}$|(?s:.*?)^\1\}};?)", text, re.MULTILINE)
        if not found:
            raise UsageError(f"{path} defines no function or struct {name!r}")
        pieces.append(textwrap.dedent(found[0]))
    return "\n\n".join(pieces) or text


def gpu_code(library: StrPath) -> dict[Target, int]:
    """The bytes of GPU code for each target, as they are stored."""
    library = user_path(library)
    if not library.is_file():
        raise UsageError(f"{library} is not a file")
    data = library.read_bytes()
    sizes: Counter[Target] = Counter()
    for container in re.finditer(re.escape(_SIGNATURE) + b"(.{8})", data, re.DOTALL):
        at = container.end()
        end = min(at + int.from_bytes(container[1], "little"), len(data))
        while at + _ENTRY.size <= end:
            kind, header, size, number = _ENTRY.unpack_from(data, at)
            if kind not in (_PTX, _NATIVE) or header < _ENTRY.size:
                break
            sizes[Target(number, native=kind == _NATIVE)] += size
            at += header + size
    return dict(sizes)


@dataclass(frozen=True)
class Library:
    """A built library. It can be passed wherever a path is expected."""

    path: Path
    target: Target
    nvcc: str | None
    seconds: float | None
    """How long the build took; None if it came from the cache."""
    headers: Headers | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        code = "native code" if self.target.native else "PTX"
        against = f", against TensorRT {self.headers.version}'s headers" if self.headers else ""
        when = "from the cache" if self.seconds is None else f"built in {self.seconds:.1f} s"
        return f"{self.path.name}: {code} for {self.target} by nvcc {self.nvcc}{against}; {when}"


def build_kernel(*, capability: str | None = None, ptx_only: bool = False) -> Library:
    """The kernel alone, which needs nvcc and nothing of TensorRT's.

    It is built for this GPU, or for a compute `capability` such as "12.0": as native code if nvcc
    knows it, and otherwise, or with `ptx_only`, as PTX for the driver to compile.
    """
    return build_library(None, capability=capability, ptx_only=ptx_only)


def build_library(headers: Headers | None, *, capability: str | None, ptx_only: bool) -> Library:
    """The kernel, and with `headers` the plugin around it. Both share their object files."""
    started, gpu = time.perf_counter(), _gpu_number(capability)
    tool, nvcc = nvcc_command(), describe_nvcc()
    if nvcc is None:
        raise CompileError(f"{tool[0]} does not run, or is not nvcc")
    target = choose_target(nvcc, gpu, ptx_only=ptx_only)
    folder = _shelf(gpu, ptx_only) / f"nvcc-{nvcc.version}"
    flags = [*tool, target.flag, *_COMPILE, f"-I{SOURCES / 'include'}"]
    objects = {folder / f"{file.stem}.o": [*flags, "-c", str(file)] for file in _files("*.cu")}
    path = folder / KERNEL_FILE
    if headers:
        wrapper = folder / f"headers-{sha256(*headers.files())[:12]}" / "plugin.o"
        objects[wrapper] = [*flags, f"-I{headers.folder}", "-c", *map(str, _files("plugin.cpp"))]
        path = wrapper.with_name(PLUGIN_FILE)
    if path.is_file():
        return Library(path, target, nvcc.version, None, headers)

    with ThreadPoolExecutor() as pool:
        list(pool.map(_make, objects.keys(), objects.values()))
    _make(path, [*tool, target.flag, *_LINK, *map(str, objects)])
    return Library(path, target, nvcc.version, time.perf_counter() - started, headers)


def nvcc_command() -> list[str]:
    tool = find_nvcc()
    if tool is None:
        command = install_command(driver().cuda or "12.9", jetson=is_jetson())
        where = " at CUDACXX" if os.environ.get("CUDACXX") else ""
        raise UnavailableError(f"there is no nvcc{where} to compile the kernel. Run: {command}")
    # pip's toolkit keeps its libraries in lib, where nvcc itself does not look.
    return [str(tool), f"-L{tool.resolve().parent.parent / 'lib'}"]


def already_built(file: str) -> Path | None:
    """The newest library of this name for this source and GPU. It needs no compiler."""
    found = _shelf(_gpu_number(None), ptx_only=False).rglob(file)
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def _files(pattern: str) -> list[Path]:
    folders = (SOURCES / "include", SOURCES / "src")
    return [file for folder in folders for file in sorted(folder.glob(pattern))]


def _shelf(gpu: int | None, ptx_only: bool) -> Path:
    recipe = " ".join([sha256(*filter(Path.is_file, _files("*"))), *_COMPILE, *_LINK])
    name = f"{f'sm_{gpu}' if gpu else 'any-gpu'}{'-ptx' if ptx_only else ''}"
    return cache_dir() / "kernels" / hashlib.sha256(recipe.encode()).hexdigest()[:12] / name


def _gpu_number(capability: str | None) -> int | None:
    if capability is None and (gpu := current_gpu()):
        capability = gpu.compute_capability
    if capability is None:
        return None
    if not re.fullmatch(r"\d+\.\d", str(capability)):
        raise UsageError(f"a compute capability is written like '12.0', not {capability!r}")
    return int(str(capability).replace(".", ""))


def _make(output: Path, command: Sequence[str]) -> None:
    if output.is_file():
        return
    with replacing(output) as scratch:
        done = subprocess.run(
            [*command, "-o", str(scratch)], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            lines = (done.stderr + done.stdout).strip().splitlines()
            first = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
            said = "\n".join(lines[first : first + 8])
            raise CompileError(f"nvcc could not make {output.name}:\n{said}")
