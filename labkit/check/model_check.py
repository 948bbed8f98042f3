"""A check: open the problem, search for a recipe that is right, and ship it."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.base.advice import errors_for_the_caller
from labkit.base.files import StrPath, user_path
from labkit.base.machine.board import Board
from labkit.base.progress import announce
from labkit.base.records.bundle import ENCODER
from labkit.base.records.chapter import new_run_folder
from labkit.base.records.check import (
    AUTO,
    EIGHT_BITS,
    FAIL_ON,
    PRECISIONS,
    TIME_BUDGET,
    CheckResult,
    Finding,
)
from labkit.base.records.stored import Row
from labkit.base.shapes import ProfileSpec
from labkit.base.worker import Worker
from labkit.check.problem.choice import with_target
from labkit.check.problem.gates import read_metrics, read_tolerances
from labkit.check.problem.opening import open_model
from labkit.check.problem.original import Original
from labkit.check.problem.sizes import spell
from labkit.check.problem.workdir import Workdir
from labkit.check.search.bench import Bench
from labkit.check.search.eight_bits import Quantization
from labkit.check.search.history import ENGINE, ROUNDED, History
from labkit.check.search.judges import WORKER
from labkit.check.search.number_moves import MOST_LIKE_TORCH
from labkit.check.search.stages import Repeat, Stages
from labkit.check.ship import tables
from labkit.check.ship.bundle import write_bundle
from labkit.check.ship.earlier import Earlier
from labkit.check.ship.output import INPUTS, command, require_free, write_results
from labkit.check.ship.told import findings_in
from labkit.check.ship.verdict import Verdict, obstacle_in
from labkit.errors import UnavailableError, UsageError
from labkit.graph.recipe import Recipe
from labkit.graph.rules.rule import Failure

# In GPT-2 torch's own half is off by 0.009 in the gaps between logits, and more at single tokens.
_DECODERS_NRMSE = 0.02
_WORSE = ("passed", "partial", "repaired", "hybrid", "failed")


def check_model(
    model: Any,
    inputs: Any = None,
    *,
    precision: str = "fp32",
    shapes: str | ProfileSpec | None = None,
    out: StrPath | None = None,
    time_budget: float = TIME_BUDGET,
    **options: Any,
) -> CheckResult:
    """What `labkit check` does. The result is true where the command would exit with 0.

    `model` is an ONNX file, "module:function", or a torch module with `inputs` as its example.
    `inputs` is a file, a folder, a dict of arrays or any iterable of samples; without it they are
    generated. `time_budget` is the seconds after which it settles for the best that it has.
    `options` are any of `ModelCheck`'s from `metric` on.
    """
    options |= {"precision": precision, "shapes": shapes, "out": out, "time_budget": time_budget}
    with ModelCheck(model, inputs, **options) as check:
        return check.finish()


class ModelCheck:
    """`check_model` in steps. Each runs once, after those before it, and returns a table."""

    @errors_for_the_caller()
    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        precision: str = "fp32",
        shapes: str | ProfileSpec | None = None,
        out: StrPath | None = None,
        board: Board | None = None,
        worker: Worker | None = None,
        time_budget: float = TIME_BUDGET,
        metric: Any = None,
        tolerance: Any = None,
        reference: Any = None,
        preprocess: Any = None,
        calibration: str | None = None,
        smooth: bool | None = None,
        operators: Sequence[str] | str = (),
        like: StrPath | None = None,
        keep_samples: bool = False,
        fail_on: Sequence[str] | str = (),
    ) -> None:
        self._started, self._clock = datetime.now(timezone.utc), time.monotonic()
        if not time_budget >= 0:
            raise UsageError(f"the time budget is a number of seconds, not {time_budget}")
        self._fail_on, operators = _words(fail_on), _words(operators)
        for given, choices in (([precision], PRECISIONS), (self._fail_on, FAIL_ON)):
            if unknown := [word for word in given if word not in choices]:
                raise UsageError(f"cannot check {unknown[0]!r}. Choose from: {', '.join(choices)}")
        self._earlier = earlier = Earlier.read(like) if like else None
        if earlier:
            precision = earlier.precision if precision == "fp32" else precision
            shapes = shapes or earlier.shapes or None
            if not (metric or tolerance):
                metric, tolerance = earlier.metrics, earlier.limits
        metrics, limits = read_metrics(metric), read_tolerances(tolerance)
        narrow = [precision] if precision in EIGHT_BITS else []
        if precision == AUTO and (metrics or limits):  # Only a metric can excuse eight bits.
            narrow = list(EIGHT_BITS)
        how = calibration or None, smooth, operators, precision == AUTO
        self._quantizations = [Quantization(each, *how) for each in narrow]
        if not narrow and (calibration or operators or smooth is not None):
            raise UsageError("--calibration, --smooth and --operators need --precision int8 or fp8")
        self._floats = "fp16" if narrow or precision == AUTO else precision
        reference = reference or None
        self._options = {
            "precision": precision,
            "metric": metric,
            "tolerance": limits,
            "reference": reference,
            "preprocess": preprocess,
            "calibration": calibration,
            "smooth": smooth,
            "operators": ",".join(operators),
            "like": like and user_path(like),
            "keep_samples": keep_samples or None,
        }
        self._precision, self._keep_samples = precision, keep_samples
        self._out = user_path(out) if out else None
        self._given = model, inputs
        self._workdir, coarsest = Workdir(worker, board), [*narrow, self._floats][0]
        try:
            if self._out:
                require_free(self._out, [])
            announce("reading the model and computing its reference")
            if worker is None and self._workdir.has_gpu:
                self._workdir.worker.start(WORKER, "labkit.engine.inquiry")
            call = earlier.call if earlier else None
            problem = open_model(model, inputs, shapes, self._workdir, preprocess, coarsest, call)
            if problem.torch and not keep_samples:
                problem.torch.require_blank_state()
            if problem.decoder and coarsest == "fp16" and not (metrics or limits):
                limits = {None: _DECODERS_NRMSE}
            problem = with_target(problem, coarsest, metrics, limits, reference)
            if self._out:
                require_free(self._out, problem.files)
        except BaseException:
            self._workdir.close()
            raise
        self._problem, self._time_budget = problem, time_budget - (time.monotonic() - self._clock)

    def __enter__(self) -> "ModelCheck":
        return self

    def __exit__(self, *_: object) -> None:
        self._workdir.close()

    @cached_property
    def _stages(self) -> Stages:
        """An earlier recipe, if one is given and holds. Otherwise a search from the start."""
        started, board = time.monotonic(), self._workdir.board
        if board.build_notice:
            announce(board.build_notice)
        original = Original(self._problem).run()
        seconds = max(0, self._time_budget - (time.monotonic() - started))
        bench = Bench(replace(self._problem, samples=original.samples), seconds)
        recipe = self._earlier.recipe if self._earlier else None
        if recipe and self._precision in (recipe.precision, AUTO):
            repeat = Repeat(bench, original, recipe)
            if repeat.holds():
                return repeat
        # Another spelling is only worth its risk where an engine can show it to be right.
        start = Recipe(self._floats, respelled=self._floats != "fp32" and not board.lacks("gpu"))
        if start.respelled and self._problem.decoder:  # A step waits for memory, so they are free.
            start = replace(start, fp32_sums=True)
        return Stages(bench, original, start, self._quantizations)

    def inputs(self) -> pd.DataFrame:
        """What the model is fed."""
        return pd.DataFrame(self._problem.describe_inputs())

    @errors_for_the_caller()
    def ask_tensorrt(self) -> pd.DataFrame:
        """What fails in the range, and every node that TensorRT refuses or misreads."""
        if_empty = "Nothing fails, and TensorRT refuses and misreads nothing."
        if reason := self._stages.board.lacks("tensorrt"):
            if_empty = f"TensorRT was not asked: {reason}"
        return _findings_table(self._stages.as_written.findings, if_empty)

    @errors_for_the_caller()
    def check_precision(self) -> pd.DataFrame:
        """What overflows or is lost in 16 bits."""
        stages, if_empty = (
            self._stages,
            "No rounding was simulated, so it is not known to be harmless.",
        )
        if stages.straight or any(
            each and each.what_ran == ROUNDED for each in tables.compared_in(stages.rounded)
        ):
            if_empty = "Rounding does no harm on these inputs."
        elif self._precision == "fp32":
            if_empty = "Nothing is in 16 bits. Only the engine can show what TF32's rounding does."
        found = findings_in(stages.rounded, stages.bench, stages.start.floats)
        return _findings_table([*stages.lost_digits.findings, *found], if_empty)

    @errors_for_the_caller()
    def repair(self) -> pd.DataFrame:
        """The repaired graph against the original, on the CPU."""
        history = self._stages.repaired
        rows = tables.comparison_rows(tables.compared_in(history))
        return self._table(history, rows, "There is nothing to repair.")

    @errors_for_the_caller()
    def run_on_gpu(self) -> pd.DataFrame:
        """The engine against the reference. `finish()` has the timings."""
        history = self._stages.on_gpu
        compared = [each for each in tables.compared_in(history) if each.what_ran == ENGINE]
        return self._table(history, tables.comparison_rows(compared), "No engine was compared.")

    @errors_for_the_caller()
    def meet_metric(self) -> pd.DataFrame:
        """Each output's figure over all samples. `finish()` has the layers by their harm."""
        history = self._stages.met
        rows = tables.metric_rows(history, self._stages.start.floats)
        names = self._problem.data.names if self._problem.data else []
        for row in rows:  # A notebook is passed on, so it does not name the user's files.
            if row["worst_sample"] in names:
                row["worst_sample"] = f"sample {names.index(row['worst_sample']) + 1}"
        columns = ["name", "output", "metric", "value", "limit", "samples", "worst_sample"]
        if_empty = "There is one sample, and the steps above held it to its nRMSE."
        return self._table(history, rows, if_empty, columns)

    @errors_for_the_caller()
    def finish(self) -> CheckResult:
        """Run what is left, and write check.json, report.html, any repair and the bundle."""
        return self._result

    @cached_property
    def _result(self) -> CheckResult:
        stages, problem, folder = self._stages, self._problem, self._out or new_run_folder("checks")
        if (encoder := self._check_encoder(folder / ENCODER)) is not None and not encoder.bundle:
            return encoder
        verdict, bundle = Verdict(stages), None
        precision = verdict.recipe.precision if self._precision == AUTO else self._precision
        result = verdict.result(precision, folder)
        if encoder is not None:
            _add_encoder(result, encoder)
        result.fail_on, result.command = self._fail_on, self._command(folder)
        result.started_at = self._started.isoformat(timespec="seconds")
        result.seconds = round(time.monotonic() - self._clock, 1)
        if self._earlier and not isinstance(stages, Repeat):
            result.notes.append(
                "The bundle of --like has no recipe that holds, so it was searched for."
            )
        if problem.data:
            said, numbered = json.dumps(result.as_dict()), enumerate(problem.data.names, 1)
            result.sample_numbers = {n: i for i, n in numbered if json.dumps(n)[1:-1] in said}
        if verdict.ships and verdict.built and stages.bench.samples:
            bundle = partial(
                write_bundle,
                stages=stages,
                built=verdict.built,
                result=result,
                keep_samples=self._keep_samples,
                encoder=None if encoder is None else encoder.bundle,
            )
        require_free(folder, problem.files)
        write_results(result, problem.feeds, verdict.graphs(), bundle)
        self._workdir.worker.stop()
        return result

    def _check_encoder(self, out: Path) -> CheckResult | None:
        decoder, like = self._problem.decoder, self._options["like"]
        if decoder is None or decoder.encoder is None:
            return None
        module, example, shapes = decoder.encoder
        options: Row = {"precision": self._floats, "shapes": shapes, "fail_on": self._fail_on}
        options |= {"keep_samples": self._keep_samples, "like": like and like / ENCODER}
        options["tolerance"] = MOST_LIKE_TORCH if self._floats == "fp16" else None
        return check_model(module, example, out=out, time_budget=self._time_budget / 2, **options)

    def original(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """The model as it came, on the GPU, with inputs and outputs by the graph's names."""
        from labkit.check.search.gpu_worker import as_it_came  # It loads torch.

        ran = any(row["name"].startswith("torch") and row["gpu_ms"] for row in self._result.timings)
        names = [value.name or "" for value in self._problem.model.graph.outputs]
        return as_it_came(self._problem.torch if ran else None, self._problem.files[0], names)

    @errors_for_the_caller()
    def trace(self) -> pd.DataFrame:
        """Bisect the engine of the graph as written, with no repair: a row for each trial.

        If the engine is wrong, `first_wrong` marks the node at which it begins to be.
        """
        stages = self._stages
        if not (stages.gpu and stages.bench.samples):
            reason = stages.board.lacks("gpu") or self._problem.no_reference or "it gives NaN"
            raise UnavailableError(f"cannot trace a fault: {reason}")
        recipe = Recipe(stages.start.floats, fp32=stages.rounded.recipe.fp32)
        whole = stages.gpu.on(recipe, stages.bench.samples[0])
        if isinstance(whole, Failure):
            raise UsageError("cannot trace a fault: the graph as written gives no engine that runs")
        with stages.bench.clock():
            return pd.DataFrame(tables.trial_rows(stages.gpu, recipe, whole))

    def _table(
        self, history: History, rows: list[Row], if_empty: str, columns: list[str] | None = None
    ) -> pd.DataFrame:
        if obstacle := obstacle_in(self._stages, history):
            if_empty = f"There is no graph to ship, as {obstacle}."
        return _table(rows, if_empty, columns)

    def _command(self, folder: Path) -> str | None:
        model, inputs = self._given
        problem, from_file = self._problem, isinstance(inputs, str | os.PathLike)
        file = user_path(inputs) if from_file else None if inputs is None else folder / INPUTS
        options = {"inputs": file} | self._options
        options["shapes"] = spell(problem.asked | problem.asked_values)
        if problem.decoder:
            axes = problem.decoder.spec.axes.items()
            options["shapes"] = ",".join(f"{n}={'/'.join(map(str, ends))}" for n, ends in axes)
        try:
            json.dumps([model, options], default=os.fspath)
        except TypeError:  # A module or a function that was passed in Python has no name to give.
            return None
        in_memory = not from_file and problem.data is not None and len(problem.data) > 1
        return None if in_memory else command(os.fspath(model), options)


def _add_encoder(result: CheckResult, encoder: CheckResult) -> None:
    """Its own report has the rest."""
    result.findings += encoder.findings
    result.verdict += f" Its encoder, in {ENCODER}/: {encoder.verdict}"
    result.status = max(result.status, encoder.status, key=_WORSE.index)


def _words(given: Sequence[str] | str) -> list[str]:
    return (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()


def _findings_table(findings: list[Finding], if_empty: str) -> pd.DataFrame:
    return _table(
        list(map(vars, findings)), if_empty, ["code", "module", "node", "message", "source", "fix"]
    )


def _table(rows: list[Row], if_empty: str, columns: list[str] | None = None) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=columns)
    table.attrs["empty"] = if_empty  # What a notebook shows in its place.
    return table
