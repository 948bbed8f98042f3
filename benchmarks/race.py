"""labkit's bundle beside eager torch under a CUDA graph, torch.compile and Torch-TensorRT, in fp16.

    python benchmarks/race.py OUT_DIR [--jobs N] [--ways WAY ...] [ROW ...]

It writes OUT_DIR/race.json. Each way of each row of entrants.py is made in a process of its own,
N at a time, from an empty cache. When all are made, each is timed alone on the GPU.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import entrants
import pandas as pd
import torch
from torch.utils import _pytree as pytree

import labkit
from labkit.errors import summary

Made = tuple[Callable[[entrants.Batch], Callable[[], Any]], dict[str, Any]]
"""A function that binds a batch on the GPU to a call, and figures to record."""
UNSEEN = 99
# With "auto", the transformers at a working batch are held to this, on so many batches.
AUTO = {"minilm_64x128": "cosine", "dinov2_32": "cosine", "bert_32x128": "cosine"}
BATCHES, TIME_BUDGET = 4, 180


def bundle(entrant: entrants.Entrant, out: Path, metric: str | None = None) -> Made:
    model, batch = entrant
    inputs: Any = [batch(seed) for seed in range(BATCHES)] if metric else batch(0)
    precision = "auto" if metric else "fp16"
    result = labkit.check_model(
        model, inputs, precision=precision, metric=metric, out=out, time_budget=TIME_BUDGET
    )
    loaded = labkit.load(result.bundle or result.verdict)
    figures = {key: getattr(result, key) for key in ("status", "applied", "fp32_share")}
    return lambda x: partial(loaded, **x), figures


def halved(entrant: entrants.Entrant) -> tuple[Any, Callable[[entrants.Batch], entrants.Batch]]:
    """Channels-last for pictures. A warp's coordinates need fp32, so that model gets autocast."""
    model = entrant[0].cuda()
    if isinstance(model, entrants.Registration):
        model.forward = torch.autocast("cuda")(model.forward)  # type: ignore[method-assign]
        return model, dict

    def half(x: torch.Tensor) -> torch.Tensor:
        x = x.half() if x.is_floating_point() else x
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    model = model.half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, lambda batch: {name: half(x) for name, x in batch.items()}


def eager_graph(entrant: entrants.Entrant, out: Path) -> Made:
    model, convert = halved(entrant)

    def bind(batch: entrants.Batch) -> Callable[[], Any]:
        graph = labkit.CudaGraph(partial(model, **convert(batch)))
        return lambda: graph.replay() or graph.outputs  # type: ignore[func-returns-value]

    return bind, {}


def compiled(entrant: entrants.Entrant, out: Path) -> Made:
    model, convert = halved(entrant)
    fast = torch.compile(model, mode="reduce-overhead")
    return lambda batch: partial(fast, **convert(batch)), {}


def torch_tensorrt(entrant: entrants.Entrant, out: Path) -> Made:
    # On import it looks for tensorrt.plugin, which TensorRT-RTX 1.4 names and does not ship.
    find = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: (
        None if name.endswith(".plugin") else find(name, package)
    )
    import torch_tensorrt as peer

    model, convert = halved(entrant)

    def dense(batch: entrants.Batch) -> entrants.Batch:
        return {name: x.cuda().contiguous() for name, x in convert(batch).items()}

    example = dense(entrant[1](0))
    program = torch.export.export(model.to(memory_format=torch.contiguous_format), (), example)
    options = {"use_explicit_typing": True, "use_python_runtime": True}
    fast = peer.dynamo.compile(program, arg_inputs=[], kwarg_inputs=example, **options)
    peer.runtime.set_cudagraphs_mode(True)
    return lambda batch: partial(fast, **dense(batch)), {}


WAYS: dict[str, Callable[..., Made]] = {
    "labkit": bundle,
    "labkit auto": bundle,
    "torch.compile": compiled,
    "Torch-TensorRT": torch_tensorrt,
    "eager graph": eager_graph,
}


@torch.no_grad()
def make(row: str, way: str, out: Path) -> tuple[Callable[[], Any], dict[str, Any]]:
    """The seconds run from the model to its first results. The error is on another batch."""
    model, batch = entrant = entrants.ROWS[row]()
    first, unseen = ({n: x.cuda() for n, x in batch(seed).items()} for seed in (0, UNSEEN))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = pytree.tree_leaves(model.cuda()(**unseen))
    model.cpu()
    started = time.perf_counter()
    bind, figures = WAYS[way](entrant, out, *([AUTO[row]] if way == "labkit auto" else []))
    work = bind(first)
    for _ in range(4):
        work()
    torch.cuda.synchronize()
    figures["seconds"] = round(time.perf_counter() - started, 1)
    outputs = pytree.tree_leaves((work := bind(unseen))())
    errors = [labkit.compare(*pair).nrmse for pair in zip(outputs, expected, strict=True)]
    return work, figures | {"nrmse": None if None in errors else max(filter(None, errors))}


def enter(row: str, way: str, out: Path, making: Any, all_made: Any, timing: Any) -> None:
    folder, work = out / f"{row} {way}", None
    folder.mkdir(parents=True)
    for cache in ("LABKIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[cache] = str(folder / cache)
    warnings.simplefilter("ignore")
    log = (folder / "log").open("w", buffering=1)
    with making, redirect_stdout(log), redirect_stderr(log):
        try:
            work, figures = make(row, way, folder / "check")
        except Exception as error:
            figures = {"reason": summary(error)}
        torch.cuda.empty_cache()  # All the processes wait on one GPU.
    print(row, way, figures, flush=True)
    all_made.wait()
    with timing, torch.no_grad():
        if work:
            timed = labkit.time_contenders({"": labkit.Contender(work, None)}, samples=40)
            figures["ms"] = timed[""].clocks["end_to_end"].median
    (folder / "row.json").write_text(json.dumps({"row": row, "way": way, "ms": None} | figures))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", default=list(entrants.ROWS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    asked = parser.parse_intermixed_args()
    pairs = [(row, way) for way in asked.ways for row in asked.rows]
    pairs = [(row, way) for row, way in pairs if way != "labkit auto" or row in AUTO]
    fork = multiprocessing.get_context("fork")  # So that the imports are paid once, and by none.
    shared = fork.Semaphore(asked.jobs), fork.Barrier(len(pairs)), fork.Lock()
    processes = [fork.Process(target=enter, args=(*pair, asked.out, *shared)) for pair in pairs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    rows = [json.loads((asked.out / f"{r} {w}" / "row.json").read_text()) for r, w in pairs]
    board = labkit.describe_board().caption
    record = {"board": board, "jobs": asked.jobs, "random": entrants.RANDOM_WEIGHTS, "rows": rows}
    (asked.out / "race.json").write_text(json.dumps(record, indent=1, allow_nan=False))
    print(board, pd.DataFrame(rows).pivot(index="row", columns="way", values="ms"), sep="\n")


if __name__ == "__main__":
    main()
