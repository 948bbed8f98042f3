"""ONNX's node tests, each on TensorRT alone and through labkit."""

import os
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Literal

import onnx
import pandas as pd
import psutil
from tqdm import tqdm

from labkit.base.comparing import TOLERANCES, faults
from labkit.base.machine.gpu import Gpu, gpu_from_driver
from labkit.base.worker import Worker
from labkit.engine.backend import backend
from labkit.engine.build import build_engine
from labkit.engine.node_tests import NodeTest
from labkit.errors import CrashError, LabkitError, NoRangeError, UsageError
from labkit.graph.rules.registry import RULES

Outcome = Literal["right", "repaired", "builds", "refused", "wrong", "crashed"]
MOST_WORKERS = 16
_MAY_HANG = {"GRU", "LSTM", "RNN"}
_SECONDS_TO_START = 600
_BYTES_A_WORKER = 2 << 30  # With torch and a CUDA context. A Jetson has 8 GB for everything.


@dataclass(frozen=True)
class Attempt:
    """`detail` is the repair, the refusal or the error. Without a GPU, none is right or wrong."""

    outcome: Outcome
    detail: str = ""


@cache
def get_ready(on_gpu: bool) -> None:
    """Load the libraries, so that a test's time limit is for the test alone."""
    backend()
    if on_gpu:
        import torch

        torch.zeros(1, device="cuda").item()


def attempt(test: NodeTest, through_labkit: bool, on_gpu: bool) -> Attempt:
    """Through labkit it has guards and repairs. Otherwise it is built as any builder would."""
    sizes = {n: a.ravel().tolist() for n, a in test.inputs.items() if a.dtype.kind == "i"}
    with tempfile.TemporaryDirectory(prefix="labkit-") as scratch:
        file = Path(scratch, "test.onnx")
        onnx.save(test.model, file)
        profile: dict[str, list[int]] = {}
        while True:
            try:
                engine = build_engine(
                    *(file, file.with_suffix(".plan")),
                    profiles=[profile] if profile else [],
                    guard=through_labkit,
                    repair=through_labkit,
                    cache=False,
                    progress=False,
                )
                break
            except LabkitError as error:
                # Only the parser knows which inputs it takes for sizes, which need a range.
                name = error.input if isinstance(error, NoRangeError) else None
                if name not in sizes.keys() - profile.keys():
                    # The lines after the first say what labkit could do about it.
                    lines = str(error).splitlines()
                    return Attempt("refused", " ".join(lines) if through_labkit else lines[0])
                profile[name] = sizes[name]
        repairs = " ".join(map(_with_its_cause, engine.record.repairs))
        if not on_gpu:
            return Attempt("repaired" if repairs else "builds", repairs)
        from labkit.engine.runtime.runner import Runner  # It loads torch.

        runner = Runner(engine)
        outputs = runner.run({name: test.inputs[name] for name in runner.inputs}, convert=True)
    if wrong := faults(outputs, test.expected, TOLERANCES["tf32"]):
        return Attempt("wrong", wrong[0])
    return Attempt("repaired" if repairs else "right", repairs)


def _with_its_cause(repair: str) -> str:
    """A rule's repair opens with its code, and its meaning with the fault that it is for."""
    if rule := RULES.get(repair.partition(":")[0]):
        return f"{repair} {' '.join(rule.meaning.split()).partition(' The repair')[0]}"
    return repair


def map_operators(
    tests: Sequence[NodeTest],
    *,
    on_gpu: bool | None = None,
    timeout: float = 60,
    workers: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each test, with its outcome on `tensorrt` alone and through `labkit`.

    They run in other processes, so a crash, or `timeout` seconds of no progress, costs one test.
    Without a GPU they are parsed and built, and `ran` is false.
    """
    if not timeout > 0:
        raise UsageError(f"timeout is the seconds that a test may take, not {timeout}")
    run = gpu_from_driver() is not None if on_gpu is None else on_gpu
    count = workers or _most_workers(gpu_from_driver() if run else None)
    idle: queue.Queue[Worker] = queue.Queue()

    def one_side(job: tuple[int, bool]) -> Attempt:
        worker = idle.get()
        try:
            return _in_worker(worker, tests[job[0]], job[1], run)
        finally:
            idle.put(worker)

    # Each side is a job of its own, so that neither waits for the other's hang and restart.
    # Those that may hang go first, so that their time limits pass while the others run.
    order = sorted(range(len(tests)), key=lambda index: tests[index].operator not in _MAY_HANG)
    jobs = list(product(order, (False, True)))
    with ExitStack() as held:
        crew = [held.enter_context(Worker({"OMP_NUM_THREADS": "1"}, timeout)) for _ in range(count)]
        for worker in crew:
            idle.put(worker)
        pool = ThreadPoolExecutor(count)
        held.callback(pool.shutdown, cancel_futures=True)
        ended = tqdm(
            pool.map(one_side, jobs), "builds", len(jobs), leave=False, disable=not progress
        )
        found = dict(zip(jobs, ended, strict=True))
        list(pool.map(Worker.stop, crew))  # Together: a CUDA context is slow to close.
    rows = [
        (test.name, test.operator, alone.outcome, ours.outcome, alone.detail, ours.detail)
        for index, test in enumerate(tests)
        for alone, ours in [(found[index, False], found[index, True])]
    ]
    columns = ["test", "operator", "tensorrt", "labkit", "tensorrt_detail", "labkit_detail"]
    available = [test.available for test in tests]
    return pd.DataFrame(rows, columns=columns).assign(ran=run, available=available)


def _most_workers(gpu: Gpu | None) -> int:
    """One for each core, as far as the host's memory and a GiB each of the GPU's allow."""
    limits = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BYTES_A_WORKER]
    limits += [int(gpu.memory_gib)] if gpu and gpu.memory_gib else []
    return max(1, min(MOST_WORKERS, *limits))


def _in_worker(worker: Worker, test: NodeTest, through_labkit: bool, on_gpu: bool) -> Attempt:
    worker.call(get_ready, on_gpu, timeout=_SECONDS_TO_START)  # A failure here is no test's.
    try:
        return worker.call(attempt, test, through_labkit, on_gpu)
    except CrashError as error:
        return Attempt("crashed", str(error))
    except LabkitError as error:
        worker.stop()  # CUDA does not recover from some errors.
        return Attempt("refused", f"it does not run: {error}")
