"""The search: judge the recipe, take the first move that helps, and repeat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from labkit.base.progress import announce
from labkit.check.problem.reference import Judged
from labkit.check.search.bench import Bench
from labkit.check.search.bisection import JUMP
from labkit.check.search.history import Compared, Evidence, History, Step
from labkit.check.search.judges import Judge, Simulation
from labkit.errors import RewriteError, RunError
from labkit.graph.recipe import Recipe
from labkit.graph.rules.rule import Failure

MOST_STEPS = 100


@dataclass(frozen=True)
class Case:
    """What a move is given. `judge` is the one that has the last word on numbers in this search."""

    bench: Bench
    history: History
    judge: Judge
    simulation: Simulation

    @property
    def recipe(self) -> Recipe:
        return self.history.recipe


Move = Callable[[Case, Any], Iterator[Step]]
"""Takes the evidence against a recipe, and gives steps to try. A RewriteError says why not."""
Judging = Callable[[Recipe], Evidence]
Moves = Mapping[type, Sequence[Move]]


def search(case: Case, judges: Sequence[Judging], moves: Moves) -> History:
    """The history, continued until every judge passes the recipe or no move is left."""
    history = replace(case.history, stuck=None, cause=None)
    with case.bench.clock():
        for _ in range(MOST_STEPS):
            for judge in judges:
                evidence = judge(history.recipe)
                history = history.then(evidence)
                if not evidence:
                    break
            else:
                return history
            step = _first_that_helps(replace(case, history=history), evidence, moves)
            if not isinstance(step, Step):
                return replace(history, stuck=evidence, cause=step)
            announce(f"next move: {step.move}")
            history = history.then(replace(step, fault=evidence, late=case.bench.is_late()))
    return replace(history, stuck=evidence, cause=f"{MOST_STEPS} repairs were not enough")


def _first_that_helps(case: Case, fault: Evidence, moves: Moves) -> Step | str | None:
    """Or else the first reason that a move gave for having none."""
    cause = None
    for move in moves.get(type(fault), ()):
        try:
            for step in move(case, fault):
                if step.recipe != case.recipe and _helps(case.judge, fault, step):
                    return step
        except (RewriteError, RunError) as error:
            cause = cause or str(error)
    return cause


def _helps(judge: Judge, fault: Evidence, step: Step) -> bool:
    """A wrong number has to be seen to go. Of any other step, the next round will tell."""
    if step.partial or not isinstance(fault, Compared):
        return True
    after = judge.on(step.recipe, judge.last_sample(fault), step.upto)
    if isinstance(after, Failure):
        return False
    if fault.failure or after:  # If it runs at last and is wrong, that is the next round's fault.
        return True
    return step.upto is None and is_another_fault(fault.judged[-1], after)


def is_another_fault(before: Judged, after: Judged) -> bool:
    """Whether a change has brought in a wrong kernel, which bisection can then find."""
    old, new = before.comparison, after.comparison
    if new.intermittent:
        return not old.intermittent
    return old.nrmse is not None and (new.nrmse is None or new.nrmse > JUMP * old.nrmse)
