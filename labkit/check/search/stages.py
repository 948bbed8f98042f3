"""The stages of a search. Each continues the history of the one before, with judges of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from labkit.check.problem.findings import Outcome
from labkit.check.problem.original import Original
from labkit.check.problem.reference import runnable
from labkit.check.search import graph_moves, number_moves, survey
from labkit.check.search.bench import Bench
from labkit.check.search.builder import Builder
from labkit.check.search.eight_bits import Quantization, calibrated, quantize, with_its_tolerance
from labkit.check.search.history import (
    ENGINE,
    Asked,
    Calibrated,
    Compared,
    History,
    Overflows,
    Scored,
    Timed,
)
from labkit.check.search.judges import Gpu, Simulation
from labkit.check.search.loop import Case, Judging, Moves, search
from labkit.check.search.loudness import guard
from labkit.check.search.overflows import judge_range
from labkit.check.search.padding import free_axes
from labkit.check.search.preparing import with_prepared_shapes
from labkit.check.search.probes import lacks_the_fault
from labkit.check.search.racing import fastest, is_in_doubt, race
from labkit.check.search.unseen import close_call, unseen_sample
from labkit.errors import LabkitError, PrecisionError, RewriteError, RunError
from labkit.graph.analysis import values_of
from labkit.graph.recipe import SPLITTING, Recipe
from labkit.graph.rules.registry import RULES

# The moves that change no node's type, and so are tried before anything is simulated.
FIRST_MOVES = (number_moves.accept_by_metric, number_moves.accept_like_torch, number_moves.respell)
# For each kind of evidence against a recipe, the moves to try, the cheapest first.
MOVES: Moves = {
    Asked: (
        graph_moves.leave_out_what_hangs,
        graph_moves.keep_refused_wide,
        graph_moves.leave_warps_to_the_kernel,
        graph_moves.leave_out_what_has_no_rewrite,
        graph_moves.rewrite,
        graph_moves.leave_out_the_refused,
    ),
    Overflows: (graph_moves.keep_overflows_wide,),
    Compared: (
        number_moves.avoid_tf32,
        *FIRST_MOVES,
        number_moves.widen_the_recurrence,
        number_moves.cure_the_node,
        number_moves.widen_in_order,
        number_moves.leave_the_rest_outside,
    ),
    Scored: (number_moves.as_for_a_single_run, number_moves.widen_by_harm),
}
_MOST_UNSEEN = 3


class Stages:
    """`original` is what running the model itself has shown.

    One of `quantizations` is an order. Several are candidates, and the fastest that is right ships.
    """

    moves = MOVES

    def __init__(
        self,
        bench: Bench,
        original: Original,
        start: Recipe,
        quantizations: Sequence[Quantization] = (),
    ) -> None:
        self.bench, self.problem, self.board = bench, bench.problem, bench.workdir.board
        self.original, self._quantizations = original, quantizations
        self.quantization = quantizations[0] if len(quantizations) == 1 else None
        has_gpu = not self.board.lacks("gpu")
        start = replace(start, by_data=self.problem.by_data).plus("outside", ())
        needless = [SPLITTING] if bench.workdir.honours_tf32_flag else []
        self.start = replace(start, needless=frozenset(needless))
        is_spared = partial(lacks_the_fault, bench.workdir) if has_gpu else None
        has_tensorrt = not self.board.lacks("tensorrt")
        self.builder = Builder(bench, has_tensorrt=has_tensorrt, is_spared=is_spared)
        self.simulation = Simulation(bench)
        self.gpu = Gpu(bench, self.builder) if has_gpu else None
        self.in_range = partial(judge_range, self.simulation)
        self._within_range = cache(lambda recipe: self.search(History(recipe), self.in_range))
        self._guard = cache(partial(guard, bench))

    # 1. Ask TensorRT: with a GPU about the graph that would ship, or else about it as written.
    @cached_property
    def asked(self) -> Asked:
        if self.start.respelled and self.bench.samples and not survey.has_known_traps(self.problem):
            recipe = self._within_range(self.start).recipe
            if taken := self.builder(self._guard(recipe).recipe):
                return taken
        return self.builder.as_written(self.start)

    @cached_property
    def as_written(self) -> Outcome:
        return survey.as_written(self.problem.model, self.original, self.asked)

    @cached_property
    def lost_digits(self) -> Outcome:
        return survey.lost_digits(self.simulation, self.start.floats)

    @cached_property
    def hopeless(self) -> list[str]:
        """The codes of the faults that are the model's own, and that no recipe can cure."""
        own = [found for found in self.as_written.findings if found not in self.asked.findings]
        return sorted({found.code for found in own if not RULES[found.code].repair})

    # 2. On a GPU, go straight to the engine. If it is right, the next three stages are this one.
    @cached_property
    def straight(self) -> History | None:
        return self._first_try if self._first_try and _is_right(self._first_try) else None

    @cached_property
    def _first_try(self) -> History | None:
        if self.gpu and self.bench.samples and not self.hopeless:
            return self._straight(self.start)
        return None

    # 3. By simulation, find what has to stay in fp32.
    @cached_property
    def rounded(self) -> History:
        tried = self._first_try.recipe if self._first_try else self.start
        kept = {name: getattr(tried, name) for name in ("respelled", "fp32_sums", "tolerance")}
        start = History(replace(self.start, **kept))
        return self.straight or self.search(start, self.in_range, self.simulation)

    # 4. Repair what TensorRT does not take, verify that by simulation, and build it.
    @cached_property
    def repaired(self) -> History:
        history = self.rounded
        if self.straight or self.hopeless or self.board.lacks("tensorrt"):
            return history
        changes = self.as_written.findings or self.lost_digits.findings or history.recipe.fp32
        # If it is stuck and nothing has changed, ONNX Runtime cannot round it, which is a gap.
        simulated = [self.simulation] if changes or history.stuck is None else []
        return self._built(history, *simulated, whole=bool(self.gpu or changes))

    # 5. On a GPU, hold the engine to the reference, and repair it if it is wrong.
    @cached_property
    def on_gpu(self) -> History:
        if not (self.gpu and self.is_built(self.repaired)):
            return self.repaired
        history = self.straight or self.search(self.repaired, self.gpu, on_engine=True)
        return history if self.problem.target else self._confirmed(history, self.gpu)

    # 6. Meet the metric on all samples: in floats, and then in eight bits if they are asked for.
    @cached_property
    def met(self) -> History:
        history = self._against_the_reference(self.on_gpu)
        if self.problem.target is None or not self.is_built(history):
            return history
        history = self._meet_the_metric(history)
        if self.quantization and history.stuck is None:
            return self._quantized(self._timed(history), self.quantization)
        return history

    # 7. Time it, race the other candidates, and prepare the shapes that serve a range.
    @cached_property
    def final(self) -> History:
        history = self._timed(self.met)
        if history.stuck is not None or not self.bench.samples:
            return history
        with self.bench.clock():
            if self.gpu and history.engine():
                history = fastest(history, self._candidates(history))
            axes = list(free_axes(self.problem))
            return with_prepared_shapes(self.problem, axes, self.gpu, history)

    def _candidates(self, first: History) -> Iterator[tuple[str, History | None]]:
        """Each is made only when its turn comes, and while there is time."""
        recipe, others = first.recipe, dict[str, Callable[[], History | None]]()
        if (
            recipe.respelled
            and not (recipe.quantized or recipe.outside)
            and is_in_doubt(first, self.board)
        ):
            others["fp16 as written"] = partial(self._variant, replace(self.start, respelled=False))
        for each in () if self.quantization else self._quantizations:
            others[each.precision] = partial(self._quantized, first, each)
        if len(self._quantizations) > 1 and recipe.fp32:  # bf16's range needs no fp32.
            others["bf16"] = partial(self._variant, replace(self.start, precision="bf16"))
        for name, make in others.items():
            if not self.bench.is_late():
                self.bench.say(f"racing {name}")
                try:
                    made = make()
                except RunError:  # It does not build, or does not run.
                    made = None
                yield name, made and self._timed(made)

    def _variant(self, start: Recipe) -> History | None:
        history = self._straight(start)
        if not _is_right(history):
            return None
        return self._meet_the_metric(history) if self.problem.target else history

    def _straight(self, start: Recipe) -> History:
        assert self.gpu is not None
        history = self._built(self._within_range(start), whole=True)
        if self.is_built(history):
            case = self._case(history, on_engine=True)
            history = search(case, [self.gpu], {Compared: FIRST_MOVES})
        return history

    def _built(self, history: History, *simulated: Judging, whole: bool) -> History:
        judges: list[Judging] = [self.in_range, self.simulation.rewrites, *simulated]
        if self.asked.recipe == self.asked.recipe.as_written():
            judges.insert(0, self.builder.as_written)
        history = self.search(self._with_doubles_outside(history), *judges)
        if history.stuck is not None:
            return history
        history = history.then(self._guard(history.recipe))
        return self.search(history, partial(self.builder, whole=whole))

    def _confirmed(self, history: History, gpu: Gpu) -> History:
        """A close call gets what margin is free, and then has to hold on inputs that are new.

        Those are made up, so they may move the search on, but they cannot fail a model.
        """
        while len(gpu.unseen) < _MOST_UNSEEN and history.stuck is None:
            if (near := close_call(history)) is None:
                break
            trial = history
            if history.recipe.floats != "fp32" and not (gpu.unseen or self.bench.is_late()):
                step = number_moves.with_fp32_sums(gpu, history.recipe, near)
                trial = history.then(step) if step else history
            try:
                gpu.unseen.append(unseen_sample(self.bench, len(gpu.unseen)))
            except RunError:
                break
            again = self.search(trial, gpu, on_engine=True)
            if again.stuck is not None or again.recipe.outside != history.recipe.outside:
                gpu.unseen.pop()
                break
            if again.recipe.as_built() == trial.recipe.as_built():
                return again
            history = again
        return history

    def _quantized(self, history: History, asked: Quantization) -> History:
        with self.bench.clock():
            history = quantize(self._case(history, on_engine=True), asked)
        return self._meet_the_metric(history) if history.recipe.quantized else history

    def search(self, history: History, *judges: Judging, on_engine: bool = False) -> History:
        return search(self._case(history, on_engine=on_engine), judges, self.moves)

    def is_built(self, history: History) -> bool:
        """Whether later stages can go on. Without a GPU, a quantised graph is only parsed."""
        asked = history.last(Asked)
        if history.stuck is not None or asked is None or asked.inquiry is None:
            return False
        verifiable = bool(self.bench.samples) or not self.has_faults
        return verifiable and (bool(history.recipe.quantized) or not asked.inquiry.unbuilt)

    @property
    def has_faults(self) -> bool:
        return bool(self.as_written.findings)

    def _case(self, history: History, *, on_engine: bool) -> Case:
        judge = self.gpu if on_engine and self.gpu else self.simulation
        return Case(self.bench, history, judge, self.simulation)

    def _with_doubles_outside(self, history: History) -> History:
        if all(found.code != "fp64-needed" for found in self.lost_digits.findings):
            return history
        nodes = self.problem.model.graph.all_nodes()
        names = [n.name for n in nodes if any(v.dtype == survey.FP64 for v in values_of(n))]
        return history.then(
            next(graph_moves.go_outside(self._case(history, on_engine=False), names))
        )

    def _against_the_reference(self, history: History) -> History:
        target = self.problem.target
        if target is None or not target.has_original:
            return history
        run = self.bench.workdir.runner(runnable(self.problem.model))
        scored = Scored(None, False, target.score(run))
        return history.then(scored) if scored else replace(history.then(scored), stuck=scored)

    def _meet_the_metric(self, history: History) -> History:
        calibration = history.last(Calibrated)
        if self.gpu and not (calibration and calibration.forced):
            return self.search(history, self.gpu, self.gpu.score, on_engine=True)
        return self.search(history, self.simulation.score)

    def _timed(self, history: History) -> History:
        earlier = history.last(Timed)
        if not (self.gpu and history.engine()) or history.stuck is not None:
            return history
        if earlier and earlier.recipe == history.recipe:
            return history
        try:
            return history.then(race(self.gpu, history))
        except LabkitError as error:
            return replace(
                history, stuck=Compared(history.recipe, ENGINE, [], self.gpu.failure(error))
            )


def _is_right(history: History) -> bool:
    return history.stuck is None and history.engine() is not None


class Repeat(Stages):
    """An earlier check's recipe on new weights. It is verified, and nothing is searched for."""

    moves: Moves = {  # noqa: RUF012
        Overflows: MOVES[Overflows],
        Compared: (number_moves.accept_by_metric, number_moves.accept_like_torch),
    }
    straight = None

    @cached_property
    def asked(self) -> Asked:
        return Asked(self.start, None, [])

    @cached_property
    def lost_digits(self) -> Outcome:
        return Outcome()

    @cached_property
    def rounded(self) -> History:
        recipe, bench = self.start, self.bench
        if recipe.by_data:
            recipe = replace(recipe, by_data=self.problem.find_data_sized(bench.graph(recipe)))
        if recipe.quantized:
            asked = Quantization(recipe.precision, recipe.calibration, recipe.smooth)
            recipe = calibrated(bench, recipe, asked)[0]
            recipe = with_its_tolerance(self._case(History(recipe), on_engine=False), recipe)
        on_cpu = () if self.gpu else (self.simulation.rewrites, self.simulation)
        return self.search(History(recipe), self.in_range, *on_cpu)

    @cached_property
    def repaired(self) -> History:
        if self.rounded.stuck is not None:
            return self.rounded
        return self.search(self.rounded.then(self._guard(self.rounded.recipe)), self.builder)

    def _candidates(self, first: History) -> Iterator[tuple[str, History | None]]:
        return iter(())

    def _confirmed(self, history: History, gpu: Gpu) -> History:
        return history

    def holds(self) -> bool:
        if self.hopeless or self.board.lacks("tensorrt") or not self.bench.samples:
            return False
        try:
            return self.met.stuck is None
        except (RewriteError, PrecisionError):  # It is for another graph.
            return False
