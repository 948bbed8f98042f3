"""How many of the families in shrunk.py end in an fp16 bundle, and why the others do not.

    python benchmarks/families.py OUT_DIR [--held-out] [--count N] [--seed N] [--jobs N] [NAME ...]

It adds a row to OUT_DIR/families.jsonl as each family ends. A hash of the name puts a family in
the half to work from, or in the half that is held out to measure on. One that does not run in
torch is counted apart, and the next takes its place. With a GPU, each bundle is also compared with
torch on inputs that its check has not seen. A seed's sample depends on the libraries' versions.
"""

import argparse
import gc
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import shrunk
import torch

import labkit
from labkit.base.records.check import CheckResult
from labkit.check.problem.opening import open_model
from labkit.check.problem.original import Original
from labkit.check.problem.workdir import Workdir
from labkit.engine.runtime.structure import tensors_in
from labkit.errors import summary

Row = dict[str, Any]
APART = "not in torch"
# A fault has been fixed from each of these, so they are no longer held out.
WORKED_FROM = {
    *(f"transformers/{name}" for name in ("glm5_next", "higgs_audio_v2", "neucodec", "univnet")),
    "transformers/qwen2_audio",
    *(f"torchvision/{name}" for name in ("detection.faster_rcnn", "maxvit")),
}


def is_held_out(name: str) -> bool:
    return name not in WORKED_FROM and hashlib.sha256(name.encode()).digest()[0] % 2 == 1


def export_only(model: Any, example: Any) -> Row:
    """The first step of a check: the export, held to torch."""
    workdir = Workdir(None, None)
    try:
        problem = open_model(model, example, None, workdir)
        causes = [f"{each.code}: {each.message}" for each in Original(problem).run().findings]
    finally:
        workdir.close()
    cause = next(iter(causes), problem.no_reference)
    traced = bool(problem.torch and problem.torch.traced)
    return {"outcome": "failed" if cause else "exported", "cause": cause, "traced": traced}


def described(result: CheckResult) -> Row:
    row: Row = {"outcome": "bundle" if result.bundle else "failed", "status": result.status}
    row |= {"outside_share": result.outside_share or 0, "fp32_share": result.fp32_share}
    row["findings"] = sorted({found.code for found in result.findings})
    if not result.bundle:
        left = next((found for found in reversed(result.findings) if not found.repaired), None)
        row["cause"] = f"{left.code}: {left.message}" if left else result.verdict
        row["line"] = left and left.source
    return row


def on_unseen_inputs(result: CheckResult, model: Any, example: Any) -> Row:
    """The worst output's nRMSE, beside the limit that the check held its own inputs to."""
    expected, again = (tensors_in(shrunk.call(model, example)) for _ in range(2))
    if not all(map(torch.equal, expected, again)):
        return {"right": None, "unseen": "the model draws random numbers"}
    on_gpu = torch.utils._pytree.tree_map(torch.Tensor.cuda, example)
    actual = tensors_in(shrunk.call(labkit.load(result.bundle or ""), on_gpu))
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return {"right": False, "unseen": "the outputs have other shapes"}
    worst = 0.0
    for got, want in zip(actual, expected, strict=True):
        same = got.cpu() == want  # As infinities may be.
        error = (got.cpu().double() - want.double())[~same].norm()
        size = want.double()[want.isfinite()].norm().clamp(min=1e-12)
        worst = max(worst, (error / size).nan_to_num(1e9, 1e9).item())
    limit = max(row["tolerance"] or 0 for row in result.comparisons)
    return {"right": worst <= limit, "unseen_nrmse": worst, "tolerance": limit}


def stages(name: str, folder: Path, asked: argparse.Namespace) -> Iterator[Row]:
    """What is known after each, so that a family that is stopped says where it was."""
    try:
        model, draw = shrunk.make(name)
    except shrunk.DoesNotRun as error:
        yield {"outcome": APART, "cause": str(error)}
        return
    example = draw()
    inputs = list(example) if isinstance(example, dict) else len(example)
    weights = sum(weight.numel() for weight in model.parameters())
    yield {"outcome": "stopped", "inputs": inputs, "weights": weights}
    try:
        if asked.export_only:
            yield export_only(model, example)
            return
        budget = asked.limit / 2
        result = labkit.check_model(
            model, example, precision="fp16", out=folder, time_budget=budget
        )
    except Exception as error:
        traceback.print_exc()
        outcome = "refused" if isinstance(error, labkit.LabkitError) else "crashed"
        cause = f"{type(error).__name__}: {error}"[:1000]
        yield {"outcome": outcome, "cause": cause, "line": getattr(error, "source", None)}
        return
    print(repr(result))
    yield described(result)
    if result.bundle and torch.cuda.is_available():
        try:
            yield on_unseen_inputs(result, model, draw())
        except Exception as error:
            traceback.print_exc()
            yield {"right": False, "unseen": summary(error)}


def work(asked: argparse.Namespace, line: Connection) -> None:
    """One family after another, since the imports take longer than most checks. None is "idle"."""
    os.setsid()  # So that its own workers can be stopped with it.
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // asked.jobs))
    while True:
        line.send(None)
        name = line.recv()
        folder = asked.out / name.replace("/", "-")
        with Path(f"{folder}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        for row in stages(name, folder, asked):
            sys.stdout.flush()
            line.send(row)
        if not asked.keep:
            shutil.rmtree(folder, ignore_errors=True)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # If this family has spoiled CUDA, the process ends here.
            torch.cuda.empty_cache()


@dataclass
class Job:
    """A process that does `work`, with the `row` of its family so far."""

    process: Any
    line: Connection
    row: Row | None = None
    started: float = 0
    idle: bool = False

    @classmethod
    def start(cls, asked: argparse.Namespace) -> "Job":
        context = multiprocessing.get_context("spawn")  # Some imports spoil CUDA for a fork.
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(asked, theirs))
        process.start()
        theirs.close()
        return cls(process, ours)

    def give(self, name: str) -> None:
        self.row = {"family": name, "outcome": APART}
        self.started, self.idle = time.monotonic(), False
        self.line.send(name)

    def listen(self) -> None:
        with suppress(EOFError, ConnectionError):
            while self.line.poll():
                if (known := self.line.recv()) is None:
                    self.idle = True
                elif self.row:
                    self.row |= known

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def sweep(names: list[str], asked: argparse.Namespace) -> Iterator[Row]:
    deadline, wanted = time.monotonic() + asked.total_limit, asked.count or len(names)
    jobs = [Job.start(asked) for _ in range(min(asked.jobs, wanted))]
    try:
        while any(job.row for job in jobs) or (names and wanted and time.monotonic() < deadline):
            wait([job.line for job in jobs], timeout=0.5)
            for index, job in enumerate(jobs):
                died, now = not job.process.is_alive(), time.monotonic()
                job.listen()
                if died and not job.started:
                    raise SystemExit("a process died before its first family")
                late = now > min(job.started + asked.limit, deadline)
                if (row := job.row) and (job.idle or died or late):
                    if not job.idle:
                        row["stopped"] = "its process died" if died else "it ran out of time"
                        job.stop()
                        jobs[index] = Job.start(asked)
                    job.row, wanted = None, wanted + (row["outcome"] == APART)
                    yield row | {"seconds": round(now - job.started, 1)}
                if job.idle and names and wanted and now < deadline:
                    job.give(names.pop(0))
                    wanted -= 1
    finally:
        for job in jobs:
            job.stop()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help="such as timm/regnet. Default: a whole half")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--count", type=int, help="how many that run in torch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--limit", type=float, default=240, help="seconds for a family")
    parser.add_argument("--total-limit", type=float, default=float("inf"), help="seconds for all")
    parser.add_argument("--export-only", action="store_true", help="build nothing")
    parser.add_argument("--keep", action="store_true", help="keep each check's folder")
    asked = parser.parse_intermixed_args()
    half = [name for name in shrunk.names() if is_held_out(name) == asked.held_out]
    random.Random(asked.seed).shuffle(half)
    if strangers := sorted(set(asked.names) - set(half)):
        parser.error(f"not in this half: {', '.join(strangers)}")
    asked.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are stopped too.
    rows = []
    for row in sweep(asked.names or half, asked):
        rows.append(row)
        with (asked.out / "families.jsonl").open("a") as file:
            print(json.dumps(row, allow_nan=False), file=file)
        said = (row.get("cause") or row.get("stopped") or row.get("unseen") or "").partition("\n")[
            0
        ][:160]
        print(f"{row['family']}, {row['seconds']} s: {row['outcome']} {said}", flush=True)
    print("Outcomes:", dict(Counter(row["outcome"] for row in rows)))
    print("Right on unseen inputs:", dict(Counter(row["right"] for row in rows if "right" in row)))


if __name__ == "__main__":
    main()
