"""The GPU's part of a check. An engine runs in the worker until it is known not to crash."""

import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from labkit.base.comparing import Comparison, Tolerance, to_numpy, worst
from labkit.base.records.bundle import KERNELS, parts_in
from labkit.check.problem.reference import Reference
from labkit.check.problem.workdir import Feeds
from labkit.engine.measure.contenders import (
    RUNS,
    Contender,
    Judge,
    checked_call,
    checked_graph,
    worst_of_runs,
)
from labkit.engine.measure.stopwatch import time_contenders
from labkit.engine.measure.timings import Timings
from labkit.engine.runtime.cuda_graph import CudaGraph
from labkit.engine.runtime.program import Program
from labkit.engine.runtime.runner import Runner
from labkit.engine.runtime.shape_set import RECURS, Replayer
from labkit.errors import DataSizedError, LabkitError, RunError, TimingWarning, summary
from labkit.graph.onnx_runtime import open_on_gpu

_AUTOCAST = dict.fromkeys(("fp16", "int8", "fp8"), torch.float16) | {"bf16": torch.bfloat16}
_SECONDS_A_CLOCK = 0.1
LayerTime = tuple[tuple[str, ...], float]


def judge_engine(
    folder: Path, feeds: Feeds, tolerance: Tolerance, reference: Reference
) -> Comparison:
    """The worst of many runs, with and without a CUDA graph."""
    contenders, _ = _engine_contenders(folder, feeds, partial(reference.judge, precision=tolerance))
    return worst(each.comparison for each in contenders.values() if each.comparison is not None)


def run_engine(folder: Path, feeds: Feeds, settled: bool = True) -> Feeds:
    program = _program(folder, settled=True) if settled else _program(folder)
    values = program.values(feeds, plain=True)
    return {name: to_numpy(value) for name, value in values.items() if name not in feeds}


def replay_ms(folder: Path, feeds: Feeds) -> float:
    replay = {"": Contender(_prepared(folder, feeds).capture().replay, None)}
    return _timed(replay, 10, burst=4)[""].clocks["gpu"].least


def _timed(contenders: dict[str, Contender], samples: int, burst: int = 1) -> Timings:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TimingWarning)  # The timings carry them.
        return time_contenders(
            contenders, samples=samples, warm_up=samples // 10, burst=burst, helpers=1
        )


def race(
    folder: Path,
    feeds: Feeds,
    verified: Comparison | None,
    tolerance: Tolerance,
    twin: Any,
    for_torch: Reference | None,
    precision: str | None,
) -> tuple[Timings, dict[str, str], float | None, list[LayerTime]]:
    """Time the engine, which has been `verified`, and a TorchModel on the GPU.

    Also gives what could not run, a hybrid's milliseconds outside TensorRT, and the layers' own.
    """
    engines, absent = _engine_contenders(folder, feeds, None)
    contenders = {name: Contender(each.work, verified) for name, each in engines.items()}
    if twin is not None:
        try:
            half = _AUTOCAST.get(precision or "")
            _add_torch(contenders, absent, twin, feeds, for_torch, tolerance, half)
        except Exception as error:  # The user's own code, on a device that it may never have seen.
            absent["torch"] = summary(error)
    started = time.perf_counter()
    for contender in contenders.values():
        contender.work()
    torch.cuda.synchronize()
    samples = max(10, min(100, int(_SECONDS_A_CLOCK / (time.perf_counter() - started))))
    found = _timed(contenders, samples), absent, *_where_time_goes(folder, feeds)
    _program.cache_clear()  # It may be the user's process.
    return found


def _where_time_goes(folder: Path, feeds: Feeds) -> tuple[float | None, list[LayerTime]]:
    from labkit.engine.runtime.inspector import profile_layers  # It loads pandas.

    values, outside, layers = dict[str, Any](feeds), list[float](), list[LayerTime]()
    for part in _program(folder, settled=True).opened:
        given = {name: values[name] for name in part.inputs}
        values |= (run := partial(part.run, given, convert=True))()
        if not isinstance(part, Runner):
            outside.append(_timed({"": Contender(run, None)}, 10)[""].clocks["gpu"].least)
            continue
        with suppress(LabkitError):  # Its sizes depend on the data, or it has no profiler.
            for layer in profile_layers(part.prepare(given, convert=True), samples=3, warm_up=1):
                layers.append((layer.nodes or (), layer.ms or 0))
    return sum(outside) or None, layers


def as_it_came(model: Any, onnx: Path, outputs: list[str]) -> Callable[..., dict[str, Any]]:
    """The TorchModel's copy on the GPU; or without one, the file on ONNX Runtime."""
    if model is None:
        session = open_on_gpu(onnx, torch.cuda.current_device())

        def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
            arrays = {each.name: to_numpy(inputs[each.name]) for each in session.get_inputs()}
            results = zip(outputs, session.run(None, arrays), strict=True)
            return {name: torch.from_numpy(array).cuda() for name, array in results}

        return run
    on_gpu = torch.no_grad()(model.twin.eval().forward)
    return lambda inputs: dict(zip(outputs, pytree.tree_leaves(on_gpu(**inputs)), strict=True))


@lru_cache(maxsize=3)
def _program(folder: Path, *, settled: bool = False) -> Program:
    """TensorRT-RTX starts a dynamic shape on stand-in kernels, unless it is to be `settled`."""
    program = Program(parts_in(folder), runtime_cache=folder.with_name(KERNELS))
    for part in program.opened if settled else ():
        if isinstance(part, Runner):
            part.eager = True
    return program


def _prepared(folder: Path, feeds: Feeds) -> Any:
    """Raises DataSizedError if its parts cannot be bound once and for all."""
    first, *others = _program(folder, settled=True).parts
    if others or not isinstance(first, Replayer):
        raise DataSizedError("a part waits for the GPU")
    return first.runner.prepare({name: feeds[name] for name in first.inputs}, convert=True)


def _unbound_contenders(folder: Path, feeds: Feeds, judge: Judge | None) -> dict[str, Contender]:
    program, contenders = _program(folder, settled=True), {}
    on_gpu = {name: torch.tensor(array).cuda() for name, array in feeds.items()}
    for name, plain in (("engine", True), ("engine + graph", False)):
        work = partial(program.values, on_gpu, plain=plain)
        program.values(on_gpu, prepare=not plain)
        for _ in range(RECURS - 1):
            started, _ = time.perf_counter(), work()
        runs = int(np.clip(1 / (time.perf_counter() - started), 3, RUNS))
        contenders[name] = Contender(work, judge and worst_of_runs(work, judge, runs=runs))
    engines = [part for part in program.parts if isinstance(part, Replayer)]
    return contenders if any(part.shapes for part in engines) else {"engine": contenders["engine"]}


def _engine_contenders(
    folder: Path, feeds: Feeds, judge: Judge | None
) -> tuple[dict[str, Contender], dict[str, str]]:
    try:
        call = _prepared(folder, feeds)
    except DataSizedError:
        contenders = _unbound_contenders(folder, feeds, judge)
        absent = {"engine + graph"} - contenders.keys()
        return contenders, dict.fromkeys(absent, "no part can be captured")
    passed_through = {name: x for name, x in feeds.items() if name not in call.outputs}

    def judged(outputs: Mapping[str, Any]) -> Comparison:
        assert judge is not None
        return judge(passed_through | dict(outputs))

    contenders = {"engine": checked_call(call, judged) if judge else Contender(call.enqueue, None)}
    try:
        graph = call.capture()
    except RunError as error:
        return contenders, {"engine + graph": str(error)}
    replayed = checked_graph(graph, judged) if judge else Contender(graph.replay, None)
    return contenders | {"engine + graph": replayed}, {}


def _add_torch(
    contenders: dict[str, Contender],
    absent: dict[str, str],
    model: Any,
    feeds: Feeds,
    reference: Reference | None,
    tolerance: Tolerance,
    half: torch.dtype | None,
) -> None:
    """torch gets the engine's arithmetic: autocast for 16 bits if that is right, else TF32."""
    model = model.eval()
    tensors = {name: tensor.cuda() for name, tensor in model.tensors(feeds).items()}
    names = list(reference.outputs) if reference else []

    def work() -> dict[str, torch.Tensor]:
        with torch.no_grad(), torch.autocast("cuda", half, half is not None, cache_enabled=False):
            return dict(zip(names, pytree.tree_leaves(model(**tensors)), strict=False))

    def judge(outputs: dict[str, torch.Tensor]) -> Comparison | None:
        return reference.judge(outputs, tolerance) if reference else None

    name = "torch"
    if half is not None:
        try:
            tried = judge(work())
            fault = None if tried is None or tried else f"is wrong under autocast ({tried.problem})"
        except RuntimeError as error:  # As when index_add is given two types.
            fault = f"fails under autocast ({summary(error)})"
        if fault:
            absent[name] = f"it {fault}"
            name, half = "torch in fp32", None
    verdict = judge(work())
    contenders[name] = Contender(work, verdict)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # After a failed capture.
            graph = CudaGraph(work)
    except RunError as error:
        absent[f"{name} + graph"] = str(error)
    else:
        graph.replay()
        contenders[f"{name} + graph"] = Contender(graph.replay, judge(graph.outputs))
