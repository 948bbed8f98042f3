"""From an ONNX file to an engine, on one path for every TensorRT release."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from labkit.base.comparing import to_numpy
from labkit.base.files import StrPath, cache_dir, digest, process_folder, user_path
from labkit.base.records.engine import EngineRecord, Sample, pack, sample_inputs
from labkit.base.records.input_contract import stored_contracts
from labkit.base.shapes import ProfileSpec, require_names
from labkit.base.worker import beat
from labkit.engine.backend import Log, backend
from labkit.engine.caches import CacheFile, shared_timings, timing_cache_on, usable_cache
from labkit.engine.network import Network, correct_layers, needs_guards
from labkit.engine.options import BuildOptions
from labkit.engine.plugin import PLUGIN, require_plugins
from labkit.engine.repaired import build_repaired
from labkit.engine.store import Engine, gpu_label, read_engine, write_engine
from labkit.engine.tf32 import require_real_fp32
from labkit.errors import EngineRefusedError, PrecisionError, UsageError, summary
from labkit.graph.analysis import coarsest_arithmetic, declared_shapes, flatten
from labkit.graph.grid_sample import uses_plugin, without_plugin
from labkit.graph.model_file import all_nodes, as_file, fingerprint, load_model, weight_files
from labkit.graph.onnx_runtime import run_onnx
from labkit.graph.precision.casts import HALVES
from labkit.graph.precision.convert import fp32_nodes
from labkit.graph.precision.overflow import find_fp16_overflows

# A build that ends sooner shows no bar at all.
QUIET_SECONDS = 2.0
# Raise this whenever the same graph and options would give another engine, to retire the cache.
RECIPE = 7
# Builds share one log, and TensorRT-RTX has hung on several at once. Use processes for that.
_ONE_BUILD = threading.RLock()


@contextmanager
def build_progress(trt: Any, config: Any, *, show: bool) -> Iterator[None]:
    """The bar names the phase that TensorRT last reported, and counts the steps so far."""
    interrupted, quiet_seconds = False, backend().quiet_seconds

    def draw(phase: str, steps: int) -> None:
        nonlocal interrupted
        try:
            beat(quiet_seconds)
            bar.set_description_str(phase, refresh=False)
            bar.update(steps)
        except KeyboardInterrupt:  # An exception cannot travel up through TensorRT.
            interrupted = True

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, _parent: str | None, _steps: int) -> None:
            draw(name, 0)

        def step_complete(self, name: str, _step: int) -> bool:
            draw(name, 1)
            return not interrupted  # False cancels the build.

        def phase_finish(self, _name: str) -> None:
            """TensorRT requires this method."""

    layout = "{desc}: {n} steps [{elapsed}]"
    with tqdm(
        delay=QUIET_SECONDS, leave=False, disable=not show, miniters=0, bar_format=layout
    ) as bar:
        monitor = Monitor()  # TensorRT does not own it, so the name holds it through the build.
        config.progress_monitor = monitor
        yield
    beat()
    if interrupted:
        raise KeyboardInterrupt


def build_engine(
    onnx: StrPath,
    path: StrPath | None = None,
    *,
    precision: str = "fp32",
    tf32: bool = True,
    workspace_mib: int | None = None,
    profiles: ProfileSpec | Sequence[ProfileSpec] = (),
    keep_fp32: Collection[str] = (),
    sample: Mapping[str, Any] | None = None,
    guard: bool = True,
    cache: bool = True,
    timing_cache: StrPath | None = None,
    progress: bool = True,
    repair: bool = False,
) -> Engine:
    """Build an engine, or take it from the cache; with `path`, also put it there.

    `precision` is "fp32" (the graph as written), "fp16" or "bf16" (inside; inputs and outputs stay
    as they are) or "fp16-flag" (full TensorRT 10 picks for each layer).
    `cache=False` always builds.
    With `sample` inputs, the engine carries a reference and checks itself wherever it is loaded,
    and in fp16 the nodes that overflow on those inputs stay in fp32.
    `guard=False` builds what TensorRT would misread or miscompute, and an ignored `tf32=False`.
    `repair=True` rewrites exactly what TensorRT refuses. The record lists every such change.
    `timing_cache` is a file in which full TensorRT keeps its kernel timings, in place of the one
    that all builds share.
    """
    options = BuildOptions(precision, tf32, workspace_mib, profiles, keep_fp32, guard, repair)
    source, path = user_path(onnx), None if path is None else user_path(path)
    model = load_model(source)
    if path is not None and path.resolve() == source.resolve():
        raise UsageError(f"the engine would overwrite its own graph, {source}")
    if options.precision == "fp16-flag" and not backend().has_fp16_flag:
        raise PrecisionError(
            f"{backend().label} has no working FP16 flag; only full TensorRT 10 does. "
            "precision='fp16' works on every release."
        )

    timings = usable_cache(timing_cache, "timing")
    graph_hash, weights = fingerprint(source, model), weight_files(model)
    carried = None if sample is None else make_sample(source, model, sample)
    if sample is not None and options.precision == "fp16" and options.guard:
        with _for_onnx_runtime(source, model) as file:
            overflowing = find_fp16_overflows(file, sample)
        options.keep_fp32 = tuple(sorted({*options.keep_fp32, *overflowing}))
    key = digest([RECIPE, graph_hash, _as_stored(options), backend().label, gpu_label()])[:32]
    slot = cache_dir() / "engines" / f"{key}.plan"
    found = _from_cache(slot) if cache else None
    build = partial(
        build_plan, graph_hash=graph_hash, options=options, timings=timings, progress=progress
    )
    with _ONE_BUILD:
        plan, record = found or build_repaired(source, model, options, build)
    if not found and (cache or path is None):
        write_engine(slot, plan, record)
    if path is not None:
        slot = path
        onnx_file, *others = (
            os.path.relpath(file.resolve(), slot.resolve().parent) for file in (source, *weights)
        )
        record = replace(record, source=onnx_file, weights=others)
    elif carried:  # A record is read from beside its plan, and the cache must hold no sample.
        slot = process_folder() / f"{key}-{digest(carried)[:16]}.plan"
    if path is not None or carried:
        record = replace(record, sample=carried)
        write_engine(slot, plan, record)
    return Engine(slot, record, cached=found is not None)


def make_sample(onnx: Path, model: ir.Model, inputs: Mapping[str, Any]) -> Sample:
    """What an engine carries, to check itself with wherever it is loaded."""
    require_names(inputs, declared_shapes(model.graph))
    sample: Sample = {"inputs": {n: pack(to_numpy(v), extremes=True) for n, v in inputs.items()}}
    try:
        with _for_onnx_runtime(onnx, model) as path:
            outputs = run_onnx(path, sample_inputs(sample))
    except Exception as error:
        raise UsageError(f"ONNX Runtime cannot run the sample: {summary(error)}") from error
    for name, output in outputs.items():
        if not np.isfinite(output).all():
            raise UsageError(f"on this sample {name!r} has NaN or inf, so it could prove nothing")
    if not any(output.size for output in outputs.values()):
        raise UsageError("on this sample every output is empty, so it could prove nothing")
    return sample | {"outputs": {n: pack(v, extremes=False) for n, v in outputs.items()}}


def _for_onnx_runtime(onnx: Path, model: ir.Model) -> AbstractContextManager[Path]:
    return as_file(without_plugin(model)) if uses_plugin(model) else nullcontext(onnx)


def _as_stored(options: BuildOptions) -> dict[str, Any]:
    return json.loads(json.dumps(vars(options), sort_keys=True))


def _from_cache(slot: Path) -> tuple[bytes, EngineRecord] | None:
    try:
        plan, record = read_engine(slot)
    except (UsageError, EngineRefusedError):  # Absent or damaged: either way it is built anew.
        return None
    return (plan, record) if record else None


def build_plan(
    source: Path | None,
    model: ir.Model,
    graph_hash: str,
    options: BuildOptions,
    timings: CacheFile | None = None,
    progress: bool = False,
    network: Network | None = None,
    draft: bool = False,
) -> tuple[bytes, EngineRecord]:
    """`model` already has its precision. `source` is None if it has changed since it was read.

    Pass `network` if `source` has been parsed already.
    """
    started, log = time.perf_counter(), Log()
    plugins = [PLUGIN] if uses_plugin(model) else []
    require_plugins(plugins, str(source or "the graph"))
    guarded = options.guard and needs_guards(model)
    if guarded:
        flatten(model)  # So that each layer can be traced to its node by name.
    precision = coarsest_precision(model, options)
    with nullcontext(source) if source and not guarded else as_file(model) as file:
        network = network or Network(file, strongly_typed=options.precision != "fp16-flag")
        repairs = [str(fault) for fault in correct_layers(network, model)] if guarded else []
        if options.guard and precision == "fp32":
            require_real_fp32(model)
        contracts = {name: found.as_dict() for name, found in stored_contracts(model).items()}
        config = network.builder.create_builder_config()
        if draft:
            config.builder_optimization_level = 0
        plan = _serialise(network, config, model, options, timings, progress)
    return plan, EngineRecord(
        tensorrt=backend().label,
        gpu=gpu_label(),
        options=_as_stored(options),
        precision=precision,
        graph_sha256=graph_hash,
        plan_sha256=hashlib.sha256(plan).hexdigest(),
        plan_bytes=len(plan),
        build_seconds=round(time.perf_counter() - started, 3),
        built_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        kept_fp32=fp32_nodes(model) if options.precision in HALVES else [],
        repairs=repairs,
        warnings=log.warnings(),
        contracts=contracts,
        plugins=plugins,
    )


def _serialise(
    network: Network,
    config: Any,
    model: ir.Model,
    options: BuildOptions,
    timings: CacheFile | None,
    show: bool,
) -> bytes:
    trt = backend().trt
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the inspector.
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.precision == "fp16-flag":
        config.set_flag(trt.BuilderFlag.FP16)
    if options.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    network.add_profiles(config, options.profiles)
    with (
        timing_cache_on(config, timings or shared_timings()),
        build_progress(trt, config, show=show),
    ):
        log = Log()
        built = network.builder.build_serialized_network(network.definition, config)
    if built is None:
        raise network.build_error(log.first_error(), (n.name for n in all_nodes(model) if n.name))
    return bytes(built)


def coarsest_precision(model: ir.Model, options: BuildOptions) -> str:
    if options.precision != "fp32":
        return coarsest_arithmetic(model) or "fp16"
    return coarsest_arithmetic(model) or ("tf32" if options.tf32 else "fp32")
