"""From an ONNX file to an engine, on one path for every TensorRT release."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path

import onnx_ir as ir

from labkit.engine.backend import backend
from labkit.engine.network import Network
from labkit.engine.options import BuildOptions, ProfileSpec, checked_options
from labkit.engine.progress import build_progress
from labkit.engine.store import Engine, EngineRecord, gpu_label, read_engine, write_engine
from labkit.errors import EngineRefusedError, PrecisionError, UsageError
from labkit.files import StrPath, cache_dir
from labkit.graph.half import convert_to_fp16
from labkit.graph.model_file import all_nodes, fingerprint, load_model, save_model

# Raise this whenever the same graph and options would give another engine, to retire the cache.
RECIPE = 1


def build_engine(
    onnx: StrPath,
    path: StrPath | None = None,
    *,
    precision: str = "fp32",
    tf32: bool = True,
    workspace_mib: int | None = None,
    profiles: ProfileSpec | Sequence[ProfileSpec] = (),
    keep_fp32: Collection[str] = (),
    cache: bool = True,
    progress: bool = True,
) -> Engine:
    """Build an engine, or take it from the cache; with `path`, also put it there.

    `precision` is "fp32" (the graph as written), "fp16" (fp16 inside, inputs and outputs as they
    are) or "fp16-flag" (full TensorRT 10 picks for each layer). `cache=False` always builds.
    """
    options = checked_options(precision, tf32, workspace_mib, profiles, keep_fp32)
    source = Path(onnx)
    model = load_model(source)
    if path is not None and Path(path).resolve() == source.resolve():
        raise UsageError(f"the engine would overwrite its own graph, {source}")
    if options.precision == "fp16-flag" and not backend().has_fp16_flag:
        raise PrecisionError(
            f"{backend().label} has no working FP16 flag; only full TensorRT 10 does. "
            "precision='fp16' works on every release."
        )

    graph_hash = fingerprint(source, model)
    identity = [RECIPE, graph_hash, asdict(options), backend().label, gpu_label()]
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    slot = cache_dir() / "engines" / f"{key[:32]}.plan"
    found = _from_cache(slot) if cache else None
    plan, record = found or _build(source, model, graph_hash, options, progress)
    if not found and (cache or path is None):
        write_engine(slot, plan, record)
    if path is not None:
        slot = Path(path)
        record = replace(record, source=os.path.relpath(source.resolve(), slot.resolve().parent))
        write_engine(slot, plan, record)
    return Engine(slot, record, cached=found is not None)


def _from_cache(slot: Path) -> tuple[bytes, EngineRecord] | None:
    try:
        plan, record = read_engine(slot)
    except (UsageError, EngineRefusedError):  # Absent or damaged: either way it is built anew.
        return None
    return (plan, record) if record else None


def _build(
    source: Path, model: ir.Model, graph_hash: str, options: BuildOptions, progress: bool
) -> tuple[bytes, EngineRecord]:
    trt, log = backend().trt, backend().log
    started, mark = time.perf_counter(), log.mark()
    with tempfile.TemporaryDirectory(prefix="labkit-build-") as scratch:
        kept = []
        if options.precision == "fp16":
            kept = convert_to_fp16(model, options.keep_fp32)
            source = save_model(model, Path(scratch) / "model.onnx")
        network = Network(source, strongly_typed=options.precision != "fp16-flag")

        config = network.builder.create_builder_config()
        (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if options.precision == "fp16-flag":
            config.set_flag(trt.BuilderFlag.FP16)
        if options.workspace_mib is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
        network.add_profiles(config, options.profiles)

        building = log.mark()
        with build_progress(trt, config, show=progress):
            built = network.builder.build_serialized_network(network.definition, config)
        if built is None:
            raise network.build_error(building, (n.name for n in all_nodes(model) if n.name))
    plan = bytes(built)
    return plan, EngineRecord(
        tensorrt=backend().label,
        gpu=gpu_label(),
        options=json.loads(json.dumps(asdict(options))),  # As it will read back from disk.
        graph_sha256=graph_hash,
        plan_sha256=hashlib.sha256(plan).hexdigest(),
        plan_bytes=len(plan),
        build_seconds=round(time.perf_counter() - started, 3),
        built_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        kept_fp32=kept,
        warnings=log.warnings(mark),
    )
