"""The GPU's part of a check. It runs in the worker."""

import pickle
import time
import warnings
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from labkit.check.reference import Reference
from labkit.check.workdir import Feeds
from labkit.engine.backend import backend
from labkit.errors import RunError, TimingWarning, summary
from labkit.measure.contenders import Contender, checked_call, checked_graph
from labkit.measure.parity import Comparison, worst
from labkit.measure.stopwatch import time_contenders
from labkit.measure.timings import Timings
from labkit.numerics import TOLERANCES, Tolerance, to_numpy
from labkit.runtime.cuda_graph import CudaGraph
from labkit.runtime.runner import Runner

_AUTOCAST = {TOLERANCES["fp16"]: torch.float16, TOLERANCES["bf16"]: torch.bfloat16}
_SECONDS_A_CONTENDER = 2


def judge_engine(
    plan: Path, feeds: Feeds, reference: Reference, tolerance: Tolerance
) -> Comparison:
    """The worst of many runs, with and without a CUDA graph."""
    contenders, _ = _engine_contenders(plan, feeds, reference, tolerance)
    return worst(each.comparison for each in contenders.values() if each.comparison is not None)


def run_engine(plan: Path, feeds: Feeds) -> Feeds:
    """With the kernels that it settles on: TensorRT-RTX starts a dynamic shape on stand-ins."""
    runner = Runner(plan, runtime_cache=plan.with_suffix(".kernels"))
    if cache := runner.runtime_cache:
        eager = backend().trt.DynamicShapesKernelSpecializationStrategy.EAGER
        cache.config.dynamic_shapes_kernel_specialization_strategy = eager
    outputs = runner.run({name: feeds[name] for name in runner.inputs}, convert=True)
    return {name: to_numpy(output) for name, output in outputs.items()}


def race(
    plan: Path,
    feeds: Feeds,
    reference: Reference | None,
    tolerance: Tolerance,
    pickled: bytes | None,
    for_torch: Reference | None,
) -> tuple[Timings, dict[str, str]]:
    """Compare and time the engine, and the `pickled` TorchModel. Also gives what could not run."""
    contenders, absent = _engine_contenders(plan, feeds, reference, tolerance)
    if pickled is not None:
        try:
            _add_torch(contenders, absent, pickle.loads(pickled), feeds, for_torch, tolerance)
        except Exception as error:  # The user's own code, on a device that it may never have seen.
            absent["torch"] = summary(error)
    started = time.perf_counter()
    for contender in contenders.values():
        contender.work()
    torch.cuda.synchronize()
    each = (time.perf_counter() - started) / len(contenders)
    samples = max(10, min(200, int(_SECONDS_A_CONTENDER / 2 / each)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TimingWarning)  # The timings carry them.
        return time_contenders(contenders, samples=samples, warm_up=samples // 10), absent


@lru_cache(maxsize=1)
def _runner(plan: Path) -> Runner:
    return Runner(plan)


def _engine_contenders(
    plan: Path, feeds: Feeds, reference: Reference | None, tolerance: Tolerance
) -> tuple[dict[str, Contender], dict[str, str]]:
    runner = _runner(plan)
    call = runner.prepare({name: feeds[name] for name in runner.inputs}, convert=True)
    judge = partial(reference.judge, precision=tolerance) if reference else None
    contenders = {"engine": checked_call(call, judge) if judge else Contender(call.enqueue, None)}
    try:
        graph = call.capture()
    except RunError as error:
        return contenders, {"engine + graph": str(error)}
    replayed = checked_graph(graph, judge) if judge else Contender(graph.replay, None)
    return contenders | {"engine + graph": replayed}, {}


def _add_torch(
    contenders: dict[str, Contender],
    absent: dict[str, str],
    model: Any,
    feeds: Feeds,
    reference: Reference | None,
    tolerance: Tolerance,
) -> None:
    """torch gets the engine's arithmetic: autocast for 16 bits if that is right, else TF32."""
    model, half = model.cuda().eval(), _AUTOCAST.get(tolerance)
    tensors = {name: tensor.cuda() for name, tensor in model.tensors(feeds).items()}
    names = list(reference.outputs) if reference else []
    torch.set_float32_matmul_precision("high")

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
        graph = CudaGraph(work)
    except RunError as error:
        absent[f"{name} + graph"] = str(error)
    else:
        graph.replay()
        contenders[f"{name} + graph"] = Contender(graph.replay, judge(graph.outputs))
