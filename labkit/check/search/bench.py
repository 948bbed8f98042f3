"""What the judges of one check share: the problem, its graph under each recipe, and the clock."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np
import onnx_ir as ir

from labkit.base.progress import announce
from labkit.check.problem.definition import Problem
from labkit.check.problem.reference import Reference
from labkit.check.problem.workdir import Feeds
from labkit.graph.activation_ranges import Activation
from labkit.graph.lowering import finished, lower, unrounded
from labkit.graph.recipe import Recipe, Rewrite
from labkit.graph.rewriting import with_rewrites
from labkit.graph.straighten import steering_inputs

_HANGS, _LEAST_PATIENCE = 5, 120
Seen = dict[str, Activation]


class Bench:
    def __init__(self, problem: Problem, seconds: float) -> None:
        self.problem, self.samples, self.workdir = problem, problem.samples, problem.workdir
        self._left, self._deadline = seconds, math.inf
        self._longest_trial = 0.0
        self._rewritten = cache(self._rewrite)
        self._activations = cache(self._trace)
        self._lowered = lru_cache(3)(self._lower)  # Each has its own copy of the weights.

    @contextmanager
    def clock(self) -> Iterator[None]:
        """The time budget is spent inside this, and not while a notebook's reader thinks."""
        running = self._deadline < math.inf
        self._deadline = self._deadline if running else time.monotonic() + self._left
        try:
            yield
        finally:
            self._left = self.seconds_left
            self._deadline = self._deadline if running else math.inf

    @property
    def seconds_left(self) -> float:
        return min(self._left, max(0, self._deadline - time.monotonic()))

    def is_late(self) -> bool:
        """Whether one more trial would not end in time."""
        return self.seconds_left <= self._longest_trial

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A build or a run. It hangs if it is silent for far longer than any before it took."""
        started = time.monotonic()
        patience = max(_LEAST_PATIENCE, _HANGS * self._longest_trial or self.seconds_left)
        with self.workdir.worker.waiting(patience):
            yield
        if (taken := time.monotonic() - started) < patience:  # Not a hang.
            self._longest_trial = max(self._longest_trial, taken)

    def say(self, text: str) -> None:
        announce(f"{text} ({self.seconds_left:.0f} s left)")

    @cached_property
    def settings(self) -> Feeds:
        """The inputs that steer a branch or a loop, and that are the same in every sample."""
        problem = self.problem
        found = {name: problem.feeds[name] for name in steering_inputs(problem.model)}
        others = map(problem.data.read, range(len(problem.data))) if found and problem.data else ()
        for feeds in chain((sample.feeds for sample in self.samples), others):
            found = {name: x for name, x in found.items() if np.array_equal(x, feeds[name])}
        return found

    def lowered(self, recipe: Recipe) -> ir.Model:
        """`lower` of the problem's graph. It is shared, so nothing may change it."""
        return self._lowered(recipe.as_built())

    def unrounded(self, recipe: Recipe) -> ir.Model:
        return unrounded(self._rewritten(recipe.rewrites), replace(recipe, rewrites=()))

    def graph(self, recipe: Recipe) -> ir.Model:
        """The graph whose nodes the recipe's levels name."""
        return self.unrounded(recipe.as_written())

    def activations(self, recipe: Recipe) -> list[Seen]:
        """The values inside that graph, on each sample."""
        return self._activations(recipe.rewrites)

    def loudest(self, recipe: Recipe) -> Seen:
        """Each value at its largest, over all sizes and over the whole data set."""
        found: Seen = {}
        for seen in self.activations(recipe):
            found |= {n: a for n, a in seen.items() if n not in found or a.peak > found[n].peak}
        peaks = self.problem.target.peaks if self.problem.target else {}
        for name, (peak, _) in peaks.items():
            if name in found and peak > found[name].peak:
                found[name] = replace(found[name], peak=peak)
        return found

    def _lower(self, recipe: Recipe) -> ir.Model:
        if recipe.bounds or recipe.cuts:  # They come last, and the rest takes far longer.
            return finished(
                self.lowered(replace(recipe, bounds=(), cuts=frozenset())).clone(), recipe
            )
        return lower(self._rewritten(recipe.rewrites), replace(recipe, rewrites=()))

    def _rewrite(self, rewrites: tuple[Rewrite, ...]) -> ir.Model:
        source = self.problem.model.clone()
        source.graph.meta.update(profiles=[self.problem.profile], settings=self.settings)
        graph = with_rewrites(source, rewrites)
        if rewrites:
            self.problem.find_data_sized(graph)  # The new nodes have no marks yet.
        return graph

    def _trace(self, rewrites: tuple[Rewrite, ...]) -> list[Seen]:
        if not rewrites:
            return [sample.reference.seen for sample in self.samples]
        graph = self._rewritten(rewrites)
        return [Reference.of(graph, sample.feeds, self.workdir).seen for sample in self.samples]
