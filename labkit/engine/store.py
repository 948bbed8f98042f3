"""An engine on disk: TensorRT's plain plan, and beside it a record of what built it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from labkit.engine.backend import backend
from labkit.errors import EngineRefusedError, UsageError
from labkit.files import StrPath, replacing, strict_json
from labkit.gpu import current_gpu
from labkit.graph.model_file import fingerprint

FORMAT = 1


@dataclass(frozen=True)
class EngineRecord:
    tensorrt: str
    gpu: str | None
    """None when TensorRT-RTX built it without a GPU; it then compiles for the one it meets."""
    options: dict[str, Any]
    precision: str
    """The coarsest arithmetic that the graph and the options allow."""
    graph_sha256: str
    plan_sha256: str
    plan_bytes: int
    build_seconds: float
    built_at: str
    kept_fp32: list[str]
    repairs: list[str]
    warnings: list[str]
    sample: dict[str, Any] | None = None
    """A small input and its right output, for the engine to check itself with."""
    source: str | None = None
    """The ONNX file, relative to the plan. Cached engines have none: their name is its hash."""
    format: int = FORMAT
    contracts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each image input means, by its name, as `InputContract.as_dict` gives it."""
    plugins: list[str] = field(default_factory=list)
    """What has to be registered before the plan is deserialised."""


@dataclass(frozen=True)
class Engine:
    """A built engine. It can be passed wherever a path is expected."""

    path: Path
    record: EngineRecord
    cached: bool = False

    @property
    def precision(self) -> str:
        """The tolerance to compare it at: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8"."""
        return self.record.precision

    def __fspath__(self) -> str:
        return str(self.path)


def record_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")


def gpu_label() -> str | None:
    gpu = current_gpu()
    return gpu.label if gpu else None


def write_engine(path: Path, plan: bytes, record: EngineRecord) -> None:
    """Both files are complete before either takes its place; the hash ties one to the other."""
    with replacing(record_path(path)) as new_record, replacing(path) as new_plan:
        new_record.write_text(strict_json(asdict(record)), encoding="utf-8")
        new_plan.write_bytes(plan)


def read_engine(path: StrPath, *, allow_foreign: bool = False) -> tuple[bytes, EngineRecord | None]:
    """The plan and its record, unless the engine is damaged, stale or from somewhere else.

    `allow_foreign` lets through an engine from another GPU or release, or one with no record.
    """
    path = Path(path)
    if not path.is_file():
        raise UsageError(f"{path} is not a file")
    plan = path.read_bytes()
    record = _read_record(path)
    if record is None:
        reason = None if allow_foreign else f"it has no record ({record_path(path).name})"
    else:
        reason = _damage(plan, record) or _staleness(path, record)
        if reason:
            raise EngineRefusedError(f"refusing {path}: {reason}. Build it again.")
        reason = None if allow_foreign else foreignness(record, backend().label, gpu_label())
    if reason:
        raise EngineRefusedError(
            f"refusing {path}: {reason}. Build it on this machine, or pass allow_foreign=True "
            "and compare its output."
        )
    return plan, record


def foreignness(record: EngineRecord, tensorrt: str, gpu: str | None) -> str | None:
    if record.tensorrt != tensorrt:
        return f"it was built by {record.tensorrt}, and this is {tensorrt}"
    if record.gpu not in (None, gpu):
        return f"it was built for {record.gpu}, and this machine has {gpu or 'no GPU'}"
    return None


def _damage(plan: bytes, record: EngineRecord) -> str | None:
    if len(plan) < record.plan_bytes:
        return f"it is truncated, at {len(plan):,} of {record.plan_bytes:,} bytes"
    if hashlib.sha256(plan).hexdigest() != record.plan_sha256:
        return "its bytes are not the ones that were built"
    return None


def _staleness(path: Path, record: EngineRecord) -> str | None:
    source = path.resolve().parent / record.source if record.source else None
    if source is None or not source.is_file():  # Engines are often shipped without their graph.
        return None
    try:
        changed = fingerprint(source) != record.graph_sha256
    except UsageError:
        changed = True
    return f"it is stale, because {record.source} has changed since the build" if changed else None


def _read_record(path: Path) -> EngineRecord | None:
    file = record_path(path)
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise EngineRefusedError(f"refusing {path}: a newer labkit wrote it. Update labkit.")
        known = {part.name for part in fields(EngineRecord)}
        return EngineRecord(**{key: value for key, value in stored.items() if key in known})
    except (ValueError, TypeError, KeyError) as error:
        raise EngineRefusedError(
            f"refusing {path}: its record {file.name} is damaged. Build it again."
        ) from error
