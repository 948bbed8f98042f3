"""labkit.accelerate: record, check the stages that matter, swap them in, and judge the whole."""

import math
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from labkit.base.files import StrPath, own_folder, user_path
from labkit.base.machine.gpu import cuda_starts
from labkit.base.progress import announce
from labkit.base.records.bundle import read_manifest
from labkit.base.records.chapter import new_run_folder
from labkit.base.records.check import AUTO, PRECISIONS, CheckResult
from labkit.check.loading import load
from labkit.check.model_check import check_model
from labkit.check.pipeline import saved
from labkit.check.pipeline.converting import batched_ms, checks_of
from labkit.check.pipeline.recording import Clock, Recorder, Timer, run_alike, type_name
from labkit.check.pipeline.results import Judge
from labkit.check.pipeline.saved import OUTSIDE, WHOLE, Accelerated, Record
from labkit.check.pipeline.swap import Stage, Swap, parts_of
from labkit.check.pipeline.weights import fingerprint
from labkit.check.problem.tolerances import coarsest
from labkit.engine.backend import backend
from labkit.engine.export.state import Snapshot, precision_of
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.engine.runtime.shape_set import RECURS
from labkit.engine.runtime.structure import tensors_in
from labkit.errors import LabkitError, UsageError, summary

LEAST_SHARE, SHORTEST_MS = 0.03, 0.08
_ROUNDS, _RACE_MS, _NOISE = 7, 2000, 1.05
_STATE = ("state", "writes", "replaces")
_WIDER = {AUTO: "fp16", "int8": "fp16", "fp8": "fp16", "bf16": "fp32", "fp16": "fp32"}


def accelerate(
    pipeline: Any,
    run: Callable[[], Any],
    *,
    precision: str = "fp16",
    metric: Any = None,
    tolerance: Any = None,
    out: StrPath | None = None,
) -> Accelerated:
    """Move the modules in which `run()` spends its time to TensorRT, if its result stays right.

    `pipeline` is a module, or an object that holds some. `run` does typical work with it, and
    returns the result. `metric` is as for a check, or a function of that result and the original's.
    """
    if precision not in PRECISIONS or not callable(run):
        raise UsageError(f"give a function to run, and a precision of {', '.join(PRECISIONS)}")
    backend()  # Without it, or with a broken GPU, every module would be opened in vain.
    if cuda_starts():
        require_gpu("accelerating a pipeline")
    folder = user_path(out) if out else new_run_folder("pipelines")
    with own_folder(folder), ExitStack() as on_failure:
        modules, earlier = saved.unswapped(pipeline), saved.earlier_checks(folder)
        checks = folder / f"checks-{uuid.uuid4().hex[:8]}"  # The earlier ones last until the end.
        on_failure.callback(shutil.rmtree, checks, ignore_errors=True)
        with Snapshot({"pipeline": pipeline}, weights=False) as start:
            announce("recording the pipeline")
            if precision == AUTO and not metric:  # Only a metric can excuse eight bits.
                precision = "fp16"
            own = precision_of(torch.nn.ModuleList(modules.values()), [])
            limit = coarsest(own, precision.replace(AUTO, "int8"))
            judge = Judge(run_alike(run, start)[0], limit, metric, tolerance)
            if problem := judge(run_alike(run, start)[0])[0]:
                raise UsageError(
                    f"run gives another result each time, so none could be judged: {problem}. "
                    "Seed its generators inside it, or give a metric that allows for that."
                )
            work = _Work(modules, run, start, judge, checks)
            work.choose(precision)
            record = work.prove()
        done = Accelerated(folder, record, [swap for each in work.swaps.values() for swap in each])
        done.save()
        on_failure.pop_all()
        if earlier:
            shutil.rmtree(earlier, ignore_errors=True)
    return done.swapped_in()


@dataclass
class _Work:
    modules: dict[str, Any]
    run: Callable[[], Any]
    start: Snapshot
    judge: Judge
    checks: Path
    stages: dict[str, Stage] = field(default_factory=dict)
    swaps: dict[str, list[Swap]] = field(default_factory=dict)
    recorded: dict[str, tuple[Recorder, Recorder | None]] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)
    twins: dict[str, CheckResult | str] = field(default_factory=dict)

    def choose(self, precision: str) -> None:
        """The outermost modules first. Without one that fails, its children are the outermost."""
        closed, joined, least, count = dict(self.modules), set[str](), 0.0, 0
        while count != len(closed):
            clock, count = Clock(), len(closed)
            found = {module: Recorder(module, name, clock) for name, module in closed.items()}
            run_alike(self.run, self.start, *found.values())
            if not (least := least or LEAST_SHARE * clock.ms[None]):
                raise UsageError("run called none of the pipeline's modules")
            new = [x for x in found.values() if clock.calls[x.name] and x.name not in self.stages]
            shares = defaultdict[str, float](float)  # Identical blocks count together.
            for each in new:
                shares[repr(each.module)] += clock.ms[each.name]
            for each in (x for x in new if x.name not in joined):
                name, parts = each.name, parts_of(each.module, bool(each.longest))
                stage = Stage(name, type(each.module).__name__, clock.calls[name], clock.ms[name])
                encoders = [x for x in new if x.module in parts[1:]]
                self.stages[name], self.recorded[name] = stage, (each, next(iter(encoders), None))
                too_short = cuda_starts() and stage.before_ms < SHORTEST_MS * stage.calls
                if too_short or shares[repr(each.module)] < least:
                    stage.left = "it takes too little of the time"
                    continue
                self.convert(stage, precision)
                if stage.left:
                    del closed[name]
                else:
                    joined.update(encoder.name for encoder in encoders)

    def convert(self, stage: Stage, precision: str) -> None:
        recorded, encoder = self.recorded[stage.name]
        self.asked[stage.name], module = precision, recorded.module
        self.start.restore()
        with torch.inference_mode(False), torch.autocast("cuda", enabled=False):
            result = recorded.obstacle or self._check(stage, precision)
        if isinstance(result, str):
            return self.put_back(stage, result)
        calls = recorded.usual
        errors = [row["nrmse"] for row in result.comparisons if row["nrmse"] is not None]
        stage.precision, stage.error = result.applied, max(errors, default=None)
        stage.decodes, stage.fingerprint = bool(recorded.longest), fingerprint(module)
        stage.autocast, stage.gradients = bool(calls.autocast), calls.gradients
        given = tensors_in([calls.samples, encoder.usual.samples if encoder else ()])
        stage.takes, stage.gives = sorted(set(map(type_name, given))), calls.gives
        stage.batched_ms = batched_ms(recorded)
        try:
            if cuda_starts():
                self.swaps[stage.name] = saved.swaps_for(module, stage, self.checks.parent, load)
        except LabkitError as error:
            self.put_back(stage, summary(error))

    def _check(self, stage: Stage, precision: str) -> CheckResult | str:
        """One that has a bundle, or why not. A twin repeats the first's recipe, or its fate."""
        recorded, encoder = self.recorded[stage.name]
        key = repr((recorded.module, list(recorded.kinds), set(recorded.usual.shapes), precision))
        if isinstance(twin := self.twins.get(key), str):
            return twin
        announce(f"checking {stage.name} in {precision}")
        out = self.checks / f"{list(self.stages).index(stage.name)}-{precision}"
        options: dict[str, Any] = {"precision": precision, "out": out}
        options["like"] = None if twin is None else twin.bundle
        options["metric"] = "nrmse" if precision == AUTO else None  # It lets eight bits compete.
        try:
            attempts = checks_of(recorded, encoder)
        except Exception as error:  # As when it holds a lock.
            return f"it cannot be copied: {summary(error)}"
        for model, inputs, shapes in attempts:
            try:
                result = check_model(model, inputs, shapes=shapes, **options)
            except OSError:
                raise
            except Exception as error:  # The module's own code may raise anything.
                why = f"{summary(error)} {getattr(error, 'source', None) or ''}".strip()
                continue
            stage.check, why = out.relative_to(self.checks.parent).as_posix(), result.verdict
            if result.bundle:
                if not any(map(read_manifest(result.bundle).call.get, _STATE)):
                    self.twins.setdefault(key, result)
                    return result
                why = "it keeps state, which your code may read or reset"
                break
        self.twins.setdefault(key, why)
        return why

    def put_back(self, stage: Stage, why: str) -> None:
        announce(f"{stage.name} stays in torch: {why}")
        self.swaps.pop(stage.name, None)
        stage.left, stage.precision = why, None

    def prove(self) -> Record:
        """Widen or put back what spoils the result, and put back what is no faster."""
        while True:
            problem, error = self._judged(*self.swaps)
            if not problem:
                before, after = self._race()
                problem, error = self._judged(*self.swaps)  # By now the calls are CUDA graphs.
            if problem:
                alone = {name: self._judged(name) for name in self.swaps}
                worst = max(alone, key=lambda name: (bool(alone[name][0]), alone[name][1]))
                if wider := _WIDER.get(self.asked[worst]):
                    self.convert(self.stages[worst], wider)
                else:
                    self.put_back(self.stages[worst], f"it spoils the result: {problem}")
                continue
            gains = {name: before[name] - after[name] for name in self.swaps}
            if not gains or (min(gains.values()) > 0 and after[WHOLE] < _NOISE * before[WHOLE]):
                break
            self.put_back(self.stages[min(gains, key=gains.__getitem__)], "torch is as fast")
        for name, stage in self.stages.items():
            stage.before_ms, stage.after_ms = before[name], after.get(name)
        whole, outside = ([before[key], after.get(key)] for key in (WHOLE, OUTSIDE))
        stages = [self.stages[name] for name in sorted(self.stages, key=_parents_first)]
        return Record(stages, self.checks.name, whole, outside, error if self.swaps else None)

    def _judged(self, *names: str) -> tuple[str | None, float]:
        swaps = [swap for name in names for swap in self.swaps[name]]
        try:
            return self.judge(run_alike(self.run, self.start, *swaps)[0]) if swaps else (None, 0)
        except Exception as error:  # As when the caller reads what only the original provides.
            return f"run raised {summary(error)}", math.inf

    def _race(self) -> tuple[dict[str, float], dict[str, float]]:
        """The best times without the swaps and with them, in turns, so that both meet any noise."""
        swaps = [swap for each in self.swaps.values() for swap in each]
        before, after = list[dict[str, float]](), list[dict[str, float]]()
        fewest = RECURS if swaps else 1
        while len(before) < (_ROUNDS if sum(x[WHOLE] for x in before) < _RACE_MS else fewest):
            before.append(self._timed([]))
            after += [self._timed(swaps)] if swaps else []
        return pd.DataFrame(before).min().to_dict(), pd.DataFrame(after).min().to_dict()

    def _timed(self, swaps: list[Swap]) -> dict[str, float]:
        """Timers wait for the GPU, so the whole is timed in a run without them."""
        clock, run = Clock(), partial(run_alike, self.run, self.start, *swaps)
        parts = {name: parts_of(self.modules[name], x.decodes) for name, x in self.stages.items()}
        timed = run(*(Timer(part, name, clock) for name in parts for part in parts[name]))[1]
        times = {name: clock.ms[name] for name in parts}
        return times | {OUTSIDE: timed - clock.ms[None], WHOLE: run()[1]}


def _parents_first(name: str) -> tuple[bool, list[str]]:
    return name != "pipeline", [
        part.zfill(9) if part.isdigit() else part for part in name.split(".")
    ]
