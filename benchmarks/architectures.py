"""Each model of zoo.py from torch to an fp16 bundle, and its speed beside torch's.

    python benchmarks/architectures.py OUT_DIR [--jobs N] [--time-budget SECONDS] [NAME ...]

It writes OUT_DIR/architectures.json. Checks run N at a time, and each timing has the GPU to itself.
"""

import argparse
import copy
import fcntl
import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import zoo

import labkit
from labkit.base.records.check import TIME_BUDGET, CheckResult
from labkit.engine.runtime.structure import assemble, describe, tensors_in
from labkit.errors import summary


def check(out: Path, seconds: float, name: str) -> dict[str, Any]:
    row: dict[str, Any] = {"model": name}
    try:
        with (out / f"{name}.log").open("w", buffering=1) as log, redirect_stderr(log):
            result = labkit.check_model(
                *zoo.MODELS[name](),
                precision="fp16",
                shapes=zoo.SHAPES.get(name),
                out=out / name,
                time_budget=seconds,
            )
    except labkit.LabkitError as error:
        return row | {"status": "error", "reason": summary(error)}
    print(f"{name}, {result.seconds} s: {result.verdict}", flush=True)
    figures = {key: getattr(result, key) for key in ("status", "fp32_share", "outside_share")}
    codes = sorted({found.code for found in result.findings})
    graphed = (each["gpu_ms"] for each in result.timings if each["name"] == "engine + graph")
    figures["check_gpu_ms"] = next(graphed, None)
    return row | figures | {"findings": codes, "check_seconds": result.seconds}


def caller(model: Any, example: Any, **to: Any) -> Any:
    """The example's tensors are moved once. A cache is wrapped anew, since a call extends it."""
    moved: dict[str, torch.Tensor] = {}

    def move(x: torch.Tensor) -> str:
        moved[name := str(len(moved))] = x.to(**to) if x.is_floating_point() else x.to(to["device"])
        return name

    described = describe(example, move)
    if isinstance(example, dict):
        return lambda: model(**assemble(described, moved))
    return partial(model, moved["0"])


def measure(out: Path, row: dict[str, Any]) -> dict[str, Any]:
    """End-to-end milliseconds, and the nRMSE of the first output against fp32 torch on the CPU."""
    if row["status"] in ("error", "failed") or not torch.cuda.is_available():
        return row
    model, example = zoo.MODELS[row["model"]]()
    with (out / ".lock").open("w") as lock, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fcntl.flock(lock, fcntl.LOCK_SH)
        expected = tensors_in(caller(model, example, device="cpu")())[0]
        try:
            bundle = labkit.load(CheckResult.load(out / row["model"]).bundle or "")
        except labkit.LabkitError as error:
            return row | {"status": "error", "reason": summary(error)}
        half = copy.deepcopy(model).cuda().half()
        rivals: dict[str, Any] = {"bundle": (bundle, torch.float32), "eager": (half, torch.float16)}
        contenders = {}
        for name, (rival, dtype) in rivals.items():
            work = caller(rival, example, device="cuda", dtype=dtype)
            try:
                output = [tensors_in(work())[0].clone() for _ in range(4)][-1]
            except (RuntimeError, ValueError) as error:
                row |= {f"{name}_ms": None, "reason": summary(error)}
                continue
            row[f"{name}_nrmse"] = labkit.compare(output, expected).nrmse
            contenders[name] = labkit.Contender(work, None)
        fcntl.flock(lock, fcntl.LOCK_EX)
        timed = labkit.time_contenders(contenders, samples=10, warm_up=3).contenders
    parts = ["engine" if part.endswith("plan") else "torch" for part in bundle.manifest.parts]
    row["nodes_in_onnx_runtime"] = sum(
        getattr(p, "in_onnx_runtime", 0) for p in bundle.program.opened
    )
    times = {f"{name}_ms": each.clocks["end_to_end"].median for name, each in timed.items()}
    return row | {"route": ", ".join(parts)} | times


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--time-budget", type=float, default=TIME_BUDGET)
    asked = parser.parse_intermixed_args()
    asked.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(asked.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(partial(check, asked.out, asked.time_budget), asked.names))
        (asked.out / "architectures.json").write_text(json.dumps({"models": rows}))  # In case.
        rows = list(pool.map(partial(measure, asked.out), rows))
    board = labkit.describe_board().caption
    record = {"board": board, "jobs": asked.jobs, "time_budget": asked.time_budget, "models": rows}
    (asked.out / "architectures.json").write_text(json.dumps(record, indent=1, allow_nan=False))
    print(board, pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), sep="\n")


if __name__ == "__main__":
    main()
