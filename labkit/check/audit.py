"""What in a folder must be rebuilt for this board. Plans are read as bytes, and never loaded."""

import os
import shlex
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from labkit.base.files import StrPath, user_path
from labkit.base.machine.board import Board, describe_board
from labkit.base.machine.gpu import same_gpu
from labkit.base.machine.installation import program
from labkit.base.records.bundle import read_manifest
from labkit.base.records.engine import read_record
from labkit.base.shapes import spell_shape
from labkit.base.worker import Worker
from labkit.engine.store import read_engine
from labkit.errors import EngineRefusedError, LabkitError, UsageError

_SUFFIXES = (".plan", ".engine", ".trt", ".onnx")
_HEADER = struct.Struct("<4s4xI4xQ4B")  # Magic, format, the plan's size, and the release.
_BEFORE_8_6 = {205: "8.2", 213: "8.4", 232: "8.5"}  # Their format is all that tells them apart.


def audit(folder: StrPath, board: Board | None = None) -> pd.DataFrame:
    """A row for each engine and ONNX file: whether it `runs` here, and a `command` to rebuild."""
    if not (root := user_path(folder)).is_dir():
        raise UsageError(f"{root} is not a folder. Give the one that holds your engines.")
    board, rows = board or describe_board(), []
    with Worker(timeout=120) as worker:
        for path in sorted(_files(root)):
            kind = "ONNX" if path.suffix.lower() == ".onnx" else "engine"
            built_by = "unknown" if kind == "engine" else ""
            try:
                if not path.is_file():  # Opening a pipe would wait for ever.
                    raise UsageError("it is a broken link, a pipe or a folder that cannot be read")
                if kind == "ONNX":
                    runs, reason = worker.call(_where_it_runs, path.absolute())
                else:
                    built_by, missing = _read_header(path)
                    runs, reason = _judge(path, built_by, missing, board)
            except (LabkitError, OSError) as error:
                runs = "no" if isinstance(error, EngineRefusedError) else "unknown"
                reason = str(error)
            command = _rebuild(path) if kind == "engine" and runs != "yes" else ""
            rows.append((str(path.relative_to(root)), kind, built_by, runs, reason, command))
    return pd.DataFrame(rows, columns=["file", "kind", "built_by", "runs", "reason", "command"])


def _files(root: Path) -> Iterator[Path]:
    closed: list[OSError] = []
    for folder, inner, names in os.walk(root, onerror=closed.append):
        inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
        yield from (Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES))
    yield from (Path(error.filename) for error in closed)


def _read_header(path: Path) -> tuple[str, int]:
    """The release that built it, and how many bytes it lacks. NVIDIA documents neither."""
    with path.open("rb") as file:
        head = file.read(_HEADER.size)
        if head.startswith(b"version https://git-lfs"):
            raise UsageError("it is a Git LFS pointer. Run: git lfs pull")
        # ultralytics writes the length of some JSON, that JSON, and then the plan.
        start = 4 + int.from_bytes(head[:4], "little") if head[4:5] == b"{" else 0
        file.seek(start)
        head = file.read(_HEADER.size)
    if len(head) < _HEADER.size:
        raise EngineRefusedError("it is empty, or ends before a plan's header does")
    magic, form, size, *release = _HEADER.unpack(head)
    is_full = magic in (b"ptrt", b"ftrt")
    if is_full and form in _BEFORE_8_6:
        return f"TensorRT {_BEFORE_8_6[form]}", 0
    if (is_full and [8, 6] <= release < [20]) or (magic == b"vtrt" and [1] <= release < [8]):
        flavour = "TensorRT" if is_full else "TensorRT-RTX"
        return f"{flavour} {'.'.join(map(str, release))}", start + size - path.stat().st_size
    raise UsageError("its header is not one that labkit knows")


def _judge(path: Path, built_by: str, missing: int, board: Board) -> tuple[str, str]:
    if missing > 0:
        return "no", f"it is truncated by {missing:,} bytes"
    here = f"{board.tensorrt.flavour} {board.tensorrt.version}"
    # Some releases give three numbers of their four.
    if board.tensorrt.version and not f"{built_by}.".startswith(f"{here}."):
        return "no", f"this board has {here}"
    record = read_record(path) and read_engine(path, allow_foreign=True)[1]
    if not board.gpu or board.lacks("gpu"):
        return "unknown", f"no engine can run here: {board.lacks('gpu')}"
    if record is None:
        return "unknown", "the release is this board's, but nothing says which GPU it is for"
    if record.gpu and not same_gpu(record.gpu, board.gpu.label):
        return "no", f"it was built for {record.gpu}"
    return "yes", "its record fits this release and this GPU"


def _rebuild(plan: Path) -> str:
    """The command, if the engine's bundle or graph is there. A record adds precision and shapes."""
    source, options = f"{plan.stem.partition('.onnx')[0]}.onnx", []
    with suppress(LabkitError, OSError):
        if plan.name in read_manifest(plan.parent).files:
            return _command("verify", plan.parent)
    with suppress(LabkitError, OSError):
        if record := read_record(plan):
            source = record.source or source
            options = ["--precision", record.options.get("precision", "fp32").removesuffix("-flag")]
            for profile in record.options.get("profiles", [])[:1]:
                ranges = (f"{n}:{'/'.join(map(spell_shape, each))}" for n, each in profile.items())
                options += ["--shapes", ",".join(ranges)]
    graph = plan.parent / source
    return _command("check", graph, *options) if os.access(graph, os.R_OK) else ""


def _command(verb: str, path: Path, *options: str) -> str:
    typed = f"./{path}" if str(path).startswith("-") else str(path)
    return f"{program()} {shlex.join([verb, typed, *options])}"


def _where_it_runs(path: Path) -> tuple[str, str]:
    """In a worker, since ONNX Runtime may crash on it, or not import at all."""
    from labkit.check.problem import generated_inputs as made
    from labkit.graph.analysis import fed_inputs
    from labkit.graph.model_file import load_model
    from labkit.graph.onnx_runtime import count_cpu_nodes

    inputs = fed_inputs(load_model(path).graph)
    shapes = made.default_shapes(inputs, {}, *made.DEFAULT_SIZES[0])
    on_cpu, nodes = count_cpu_nodes(path, made.generate_inputs(inputs, shapes, None))
    runs = "on the CPU" if on_cpu == nodes else "partly on the CPU" if on_cpu else "on the GPU"
    return runs, f"asked for CUDA, ONNX Runtime ran {on_cpu} of {nodes} nodes on the CPU"
