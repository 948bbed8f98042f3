"""The judges that run a recipe and hold it to the reference: simulated on the CPU, or as an engine.

Each remembers what it has seen, so a move may ask again at no cost.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir

from labkit.base.comparing import TOLERANCES, Comparison, Tolerance
from labkit.base.metrics import Score
from labkit.base.progress import announce
from labkit.check.problem.reference import (
    Judged,
    Reference,
    Sample,
    allowing_for_ties,
    has_choices,
    runnable,
)
from labkit.check.problem.tolerances import tolerance_of
from labkit.check.problem.workdir import Feeds, Run
from labkit.check.search.bench import Bench
from labkit.check.search.bisection import Boundary, first_wrong
from labkit.check.search.builder import Builder
from labkit.check.search.history import ENGINE, REWRITTEN, ROUNDED, Compared, Scored
from labkit.check.search.refusals import ask_in_parts
from labkit.errors import CrashError, LabkitError, RunError, UsageError
from labkit.graph.analysis import OUTSIDE, marked, narrow_floats
from labkit.graph.lowering import lower
from labkit.graph.onnx_runtime import is_rough
from labkit.graph.partition import alternate
from labkit.graph.precision.casts import narrow_nodes
from labkit.graph.precision.convert import always_fp32
from labkit.graph.precision.tf32 import with_operands_cut
from labkit.graph.recipe import Level, Recipe
from labkit.graph.rules.rule import Failure
from labkit.graph.subgraphs import prefix

# By name, so that only the worker loads torch.
WORKER = "labkit.check.search.gpu_worker"
# Past this, TF32 spoils the model whatever the reason, and the user has to know.
_MOST_FROM_TF32 = 3e-2


class Judge(ABC):
    what_ran: ClassVar[str]
    cures: ClassVar[tuple[tuple[Level, int], ...]]
    """What may cure one node, cheapest first, each with how many steps of its sources go along."""
    widest: ClassVar[Level]
    """The level at which rounding no longer shows here."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.problem, self.workdir = bench, bench.problem, bench.workdir
        # A sample stays alive in its own result, so its id is never reused.
        self._held: dict[tuple[Recipe, int, int | None], Judged | Failure] = {}
        self._scored: dict[Recipe, Scored] = {}
        self.unseen: list[Sample] = []
        """Inputs that were made up after a search, to see whether it had only been lucky."""

    @abstractmethod
    def hold(
        self,
        graph: ir.Model,
        folder: Path | None,
        original: ir.Model,
        sample: Sample,
        tolerance: Tolerance | None,
    ) -> Judged:
        """`graph`, whose engine is in `folder`, against `original`, allowing for near-ties."""

    @abstractmethod
    def runner(self, recipe: Recipe) -> Run:
        """For the outputs alone, on many samples."""

    @abstractmethod
    def ready(self, recipe: Recipe) -> tuple[ir.Model, Path | None]:
        """The graph that this judge runs for a recipe, and its engine."""

    @contextmanager
    def trying(self, graph: ir.Model) -> Iterator[Path | None]:
        """The engine of a graph that is not the whole model's, for the length of the block."""
        yield None

    def __call__(self, recipe: Recipe) -> Compared:
        judged: list[Judged] = []
        stream = self.problem.stream
        for sample in (*self.bench.samples, *self.unseen, *(stream.samples if stream else ())):
            found = self.on(recipe, sample)
            if isinstance(found, Failure):
                return Compared(recipe, self.what_ran, judged, found)
            judged.append(found)
            if not found:
                break
        return Compared(recipe, self.what_ran, judged)

    def on(self, recipe: Recipe, sample: Sample, upto: int | None = None) -> Judged | Failure:
        """One sample. With `upto`, only so many of the first nodes, against their own reference."""
        key = recipe, id(sample), upto
        if key not in self._held:
            if sample is self.bench.samples[0] and upto is None:
                announce(f"comparing with the reference: {self.what_ran}")
            try:
                with self.bench.trial():
                    self._held[key] = self._on(recipe, sample, upto)
            except LabkitError as error:
                self._held[key] = self.failure(error, sample.sizes)
        return self._held[key]

    def bisect(self, recipe: Recipe, wrong: Judged, good: int = 0) -> Boundary[Comparison]:
        """The first `good` nodes are known to be right. Past the deadline it tries nothing new."""
        recipe = replace(recipe, tolerance=wrong.comparison.tolerance)

        def judge(count: int, _: ir.Model) -> Comparison | None:
            if self.bench.is_late() and (recipe, id(wrong.sample), count) not in self._held:
                return None
            found = self.on(recipe, wrong.sample, count)
            return None if isinstance(found, Failure) else found.comparison

        return first_wrong(self.bench.graph(recipe), wrong.comparison, judge, good)

    def bisect_failure(self, recipe: Recipe, sample: Sample, good: int) -> Boundary[bool]:
        """For a graph that does not run. A part that runs is good, whatever numbers it gives."""

        def runs(count: int, _: ir.Model) -> bool | None:
            found = None if self.bench.is_late() else self.on(recipe, sample, count)
            if isinstance(found, Failure):
                return None if found.stage == "builder" else False
            return None if found is None else True

        return first_wrong(self.bench.graph(recipe), False, runs, good)

    def last_sample(self, compared: Compared) -> Sample:
        """The one at which it stopped."""
        if compared.failure:
            return (*self.bench.samples, *self.unseen)[len(compared.judged)]
        return compared.judged[-1].sample

    def score(self, recipe: Recipe) -> Scored:
        """A recipe that does not build or run misses every gate, and another can still be tried."""
        target, key = self.problem.target, replace(recipe, tolerance=None)
        assert target is not None
        if (raised := recipe.tolerance) and not target.chosen:  # As for the error of torch's half.
            gates = [replace(g, limit=max(g.limit, raised.of(g.output))) for g in target.gates]
            if gates != target.gates:
                target, key = replace(target, gates=gates), recipe
        if key not in self._scored:
            announce(f"measuring the metric: {self.what_ran}")
            ties = has_choices(self.problem.model) and not target.has_original
            try:
                again = partial(self._allowing_for_ties, recipe) if ties else None
                scores = target.score(self.runner(recipe), again)
            except UsageError:  # From the user's own metric.
                raise
            except LabkitError as error:
                fault = self.failure(error).sentence("it does not run")
                scores = [Score(g, worst_sample="every sample", fault=fault) for g in target.gates]
            self._scored[key] = Scored(recipe, self.what_ran == ENGINE, scores)
        return self._scored[key]

    def _on(self, recipe: Recipe, sample: Sample, upto: int | None) -> Judged:
        stream = self.problem.stream
        if upto is None and stream and stream.has(sample):
            # Through the state, the coarsest arithmetic may reach any output.
            limit = replace(recipe.tolerance or tolerance_of(self.ready(recipe)[0]), outputs=())
            return Judged(sample, sample.reference.judge(stream.ending(self.runner(recipe)), limit))
        if upto is None:
            return self.hold(*self.ready(recipe), self.problem.model, sample, recipe.tolerance)
        whole = self.bench.graph(recipe)
        part = prefix(whole, upto)
        own = Sample(sample.feeds, Reference.of(part, sample.feeds, self.workdir))
        # A part does not show which of its values become coordinates.
        recipe = recipe.plus("fp32", always_fp32(whole) - narrow_nodes(whole))
        graph = lower(part, replace(recipe, rewrites=(), bounds=()))
        with self.trying(graph) as folder:
            return self.hold(graph, folder, part, own, recipe.tolerance)

    def _allowing_for_ties(self, recipe: Recipe, feeds: Feeds, limit: float) -> Judged | None:
        with suppress(LabkitError):
            sample = Sample(feeds, Reference.of(self.problem.model, feeds, self.workdir))
            return self.hold(*self.ready(recipe), self.problem.model, sample, Tolerance(limit, ""))
        return None

    def failure(self, error: LabkitError, sizes: str = "") -> Failure:
        return Failure("crash" if isinstance(error, CrashError) else "run", None, str(error), sizes)


class Simulation(Judge):
    """ONNX Runtime on the CPU, with each result rounded to the type that it has in the graph."""

    what_ran, widest = ROUNDED, "fp32"
    cures = (("fp32", 0), ("fp32", 1), ("fp32", 3), ("fp32", 12))

    def __call__(self, recipe: Recipe) -> Compared:
        if recipe.fp32 or narrow_floats(self.ready(recipe)[0]):
            return super().__call__(recipe)
        return Compared(recipe, self.what_ran, [])

    def rewrites(self, recipe: Recipe) -> Compared:
        """The rewritten graph with nothing rounded, which has to be all but exact."""
        if not (recipe.rewrites or recipe.outside):
            return Compared(recipe, REWRITTEN, [])
        graph = self.bench.graph(recipe)
        # In a 16-bit graph a rewrite's constants are rounded. fp16 rounds them as TF32 does.
        narrow = narrow_floats(graph)
        rough = narrow or is_rough(self.problem.model)
        kind = "bf16" if ir.DataType.BFLOAT16 in narrow else "tf32" if rough else "fp32"
        exact = partial(self.hold, runnable(graph), None, self.problem.model)
        try:
            judged = [exact(sample, TOLERANCES[kind]) for sample in self.bench.samples]
        except RunError as error:
            return Compared(recipe, REWRITTEN, [], self.failure(error))
        return Compared(recipe, REWRITTEN, judged)

    def on(self, recipe: Recipe, sample: Sample, upto: int | None = None) -> Judged | Failure:
        return super().on(replace(recipe, bounds=()), sample, upto)

    def ready(self, recipe: Recipe) -> tuple[ir.Model, None]:
        return self.bench.lowered(replace(recipe, bounds=())), None

    def runner(self, recipe: Recipe) -> Run:
        return self.workdir.runner(runnable(self.ready(recipe)[0], rounding=True))

    def hold(
        self,
        graph: ir.Model,
        folder: Path | None,
        original: ir.Model,
        sample: Sample,
        tolerance: Tolerance | None,
    ) -> Judged:
        def run(variant: ir.Model) -> Feeds:
            values, outside = dict(sample.feeds), marked(variant.graph, OUTSIDE)
            for _, part in alternate(variant, outside) if outside else [(False, variant)]:
                values |= self.workdir.run(runnable(part, rounding=True), values).outputs
            return values

        limit = tolerance or tolerance_of(graph)
        judge = partial(Reference.judge, outputs=run(graph), precision=limit)
        return allowing_for_ties(judge, sample, original, graph, run, self.workdir)


class Gpu(Judge):
    """The engine itself, on many runs, plainly and as a CUDA graph."""

    what_ran, widest = ENGINE, "exact"
    cures = (("cuts", 2), ("exact", 1), ("outside", 0), ("outside", 2))

    def __init__(self, bench: Bench, builder: Builder) -> None:
        super().__init__(bench)
        self.builder = builder

    def ready(self, recipe: Recipe) -> tuple[ir.Model, Path]:
        inquiry = self.builder(recipe).inquiry
        if inquiry is None or inquiry.folder is None:
            raise _Unbuilt("the engine does not build")
        return inquiry.model, inquiry.folder

    def runner(self, recipe: Recipe) -> Run:
        """It does not wait for the best kernels at each new shape."""
        folder = self.ready(recipe)[1]
        return lambda feeds: self.call("run_engine", folder, feeds, False)

    @contextmanager
    def trying(self, graph: ir.Model) -> Iterator[Path | None]:
        folder = self.workdir.new_folder()
        try:
            refused = ask_in_parts(graph, self.problem, self.problem.profile, folder).refusals
            yield None if refused else folder
        finally:
            shutil.rmtree(folder)

    def call(self, function: str, *arguments: object) -> Any:
        return self.workdir.worker.call(f"{WORKER}:{function}", *arguments)

    def hold(
        self,
        graph: ir.Model,
        folder: Path | None,
        original: ir.Model,
        sample: Sample,
        tolerance: Tolerance | None,
    ) -> Judged:
        """Only the graph's own tolerance is raised for TF32, and never one that is given."""
        if folder is None:
            raise _Unbuilt("the engine does not build")

        def run(variant: ir.Model) -> Feeds | None:
            with self.trying(variant) as other:
                return self.call("run_engine", other, sample.feeds) if other else None

        def within(limit: Tolerance) -> Judged:
            judge = partial(self.call, "judge_engine", folder, sample.feeds, limit)
            return allowing_for_ties(judge, sample, original, graph, run, self.workdir)

        judged = within(tolerance or tolerance_of(graph))
        wider = None if tolerance else self._allowing_for_tf32(judged, original)
        return within(wider) if wider else judged

    def _allowing_for_tf32(self, judged: Judged, original: ir.Model) -> Tolerance | None:
        """A wider tolerance, if kernels that cut their operands would explain the error."""
        found, usual = judged.comparison, TOLERANCES["tf32"].nrmse
        wrong = [name for name, each in found.outputs.items() if each.problem]
        if found.intermittent or {found.tolerance.of(name) for name in wrong} != {usual}:
            return None
        cut = self.workdir.run(with_operands_cut(runnable(original)), judged.sample.feeds).outputs
        simulated = judged.sample.reference.judge(cut, found.tolerance).outputs
        errors = {name: simulated[name].nrmse or 0 for name in wrong}
        if not all(usual / 2 < error < _MOST_FROM_TF32 for error in errors.values()):
            return None
        reason = (
            "TF32 kernels may cut their operands short, which alone gives this model an nRMSE of "
            f"{max(errors.values()):.2g} on the CPU. The tolerance is raised by that."
        )
        limits = {name: found.tolerance.of(name) + errors.get(name, 0) for name in found.outputs}
        return found.tolerance.with_limits(limits, reason)

    def failure(self, error: LabkitError, sizes: str = "") -> Failure:
        if isinstance(error, _Unbuilt):
            return Failure("builder", None, str(error), sizes)
        self.workdir.worker.stop()  # CUDA does not recover from some errors.
        self.workdir.require_room(error)
        return super().failure(error, sizes)


class _Unbuilt(RunError):
    pass
