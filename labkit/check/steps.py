"""A check, step by step or all at once."""

import os
import time
from datetime import datetime, timezone
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.board import Board, describe_board
from labkit.check import output
from labkit.check.bench import Bench
from labkit.check.conclusion import comparison_rows, conclude
from labkit.check.gpu_trial import GpuTrial
from labkit.check.halving import Halving, lowered, tolerance_of
from labkit.check.reading import Reading
from labkit.check.repairs import Candidate
from labkit.check.result import CheckResult, as_table
from labkit.check.subject import open_subject
from labkit.check.tracing import Tracer, allowing_for_tf32
from labkit.engine.options import ProfileSpec
from labkit.errors import UnavailableError, UsageError
from labkit.files import StrPath
from labkit.graph.excerpts import variable_nodes
from labkit.workbook.record import new_run_folder

PRECISIONS = ("fp32", "fp16", "bf16")
_this_board = cache(describe_board)


def check_model(
    model: Any,
    inputs: Any = None,
    *,
    precision: str = "fp32",
    shapes: str | ProfileSpec | None = None,
    out: StrPath | None = None,
) -> CheckResult:
    """What `labkit check` does. The result is true if nothing was found.

    `model` is an ONNX file, "module:function", or a torch module with `inputs` as its example.
    `inputs` is an .npz file or a dict of arrays or tensors; without it they are generated.
    """
    with ModelCheck(model, inputs, precision=precision, shapes=shapes, out=out) as check:
        return check.finish()


class ModelCheck:
    """`check_model` in steps. Each runs once, after those before it, and returns a table."""

    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        precision: str = "fp32",
        shapes: str | ProfileSpec | None = None,
        out: StrPath | None = None,
        board: Board | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise UsageError(f"cannot check {precision!r}. Choose from: {', '.join(PRECISIONS)}")
        self._started, self._clock = datetime.now(timezone.utc), time.monotonic()
        self._precision, self._out = precision, Path(out).expanduser() if out else None
        self._given_board, self._bench = board, Bench()
        try:
            if self._out:
                output.require_free(self._out, [])
            self._subject = open_subject(model, inputs, shapes, self._bench)
            self._users_files = list(self._subject.files)
            self._users_files += [Path(inputs)] if isinstance(inputs, str | os.PathLike) else []
            if self._out:
                output.require_free(self._out, self._users_files)
        except BaseException:
            self._bench.close()
            raise

    def __enter__(self) -> "ModelCheck":
        return self

    def __exit__(self, *_: object) -> None:
        self._bench.close()

    def inputs(self) -> pd.DataFrame:
        """What the model is fed."""
        return pd.DataFrame(self._subject.describe_inputs())

    def ask_tensorrt(self) -> pd.DataFrame:
        """The known traps, and every node that the parser or the builder refuses or misreads."""
        return as_table(self._reading.findings)

    def check_precision(self) -> pd.DataFrame:
        """What overflows or is lost in 16 bits."""
        return as_table(self._halving.findings)

    def repair(self) -> pd.DataFrame:
        """The mended graph against the original, on the CPU."""
        return pd.DataFrame(comparison_rows(self._candidate.comparisons))

    def run_on_gpu(self) -> pd.DataFrame:
        """The engine against the reference. `finish()` has the timings."""
        return pd.DataFrame(comparison_rows(self._trial.comparisons if self._trial else {}))

    def trace(self) -> pd.DataFrame:
        """Bisect the engine of the graph as written, with no repair: a row for each trial.

        If the engine is wrong, `first_wrong` marks the node at which it begins to be.
        """
        subject, keep = self._subject, self._halving.keep
        if reason := self._board.lacks("gpu") or subject.no_reference:
            raise UnavailableError(f"cannot trace a fault: {reason}")
        model, bench = subject.model, self._bench
        tracer = Tracer(model, subject, bench, self._precision, keep, subject.feeds)
        whole = tracer.judge(model, tolerance_of(lowered(model, self._precision, keep)))
        if whole is not None and (wider := allowing_for_tf32(whole, subject, bench)):
            whole = tracer.judge(model, wider)
        if whole is None:
            raise UsageError("cannot trace a fault: the graph as written gives no engine that runs")
        nodes = variable_nodes(model)
        boundary = None if whole else tracer.bisect(whole)
        trials = boundary.trials if boundary else {len(nodes): whole}
        return pd.DataFrame(
            {
                "nodes": count,
                "last": nodes[count - 1].name,
                "nrmse": found.nrmse,
                "passed": found.passed,
                "first_wrong": boundary is not None and count == boundary.bad,
            }
            for count, found in trials.items()
            if found is not None
        )

    def finish(self) -> CheckResult:
        """Run what is left, and write check.json, report.html and any verified repair."""
        return self._result

    @cached_property
    def _board(self) -> Board:
        return self._given_board or _this_board()

    @cached_property
    def _reading(self) -> Reading:
        return Reading(self._subject, self._bench).run(self._board.lacks("tensorrt"))

    @cached_property
    def _halving(self) -> Halving:
        return Halving(self._subject, self._bench, self._precision).run()

    @cached_property
    def _candidate(self) -> Candidate:
        findings = [*self._reading.findings, *self._halving.findings]
        candidate = Candidate(self._subject, self._bench, self._halving)
        return candidate.run(findings, self._reading.inquiry, to_run=not self._board.lacks("gpu"))

    @cached_property
    def _trial(self) -> GpuTrial | None:
        if self._candidate.obstacle or self._board.lacks("gpu") or self._board.gpu is None:
            return None
        return GpuTrial(self._candidate, self._board.gpu.name).run()

    @cached_property
    def _result(self) -> CheckResult:
        folder = self._out or new_run_folder("checks")
        result, graphs = conclude(self._reading, self._candidate, self._trial, self._board, folder)
        result.started_at = self._started.isoformat(timespec="seconds")
        result.seconds = round(time.monotonic() - self._clock, 1)
        output.require_free(result.folder, self._users_files)
        output.write_results(result, self._subject.feeds, graphs)
        self._bench.worker.stop()
        return result
