"""The model as it is, on the CPU, at the inputs' sizes and over the range."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from labkit.base.comparing import Comparison, faults
from labkit.check.problem.data.data_set import progress
from labkit.check.problem.definition import LOUDEST, Problem
from labkit.check.problem.findings import Outcome, findings_of
from labkit.check.problem.opening import blames_inputs
from labkit.check.problem.reference import (
    Reference,
    Sample,
    evidence_in,
    runnable,
)
from labkit.check.problem.sizes import BETWEEN, Size, breaks_a_sum, spell_sizes
from labkit.check.problem.tolerances import tolerance_of
from labkit.check.problem.workdir import Feeds, Run
from labkit.errors import RunError, UsageError, listed
from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import reads, variable_nodes
from labkit.graph.rules.rule import Difference, Failure, Subject

if TYPE_CHECKING:
    from labkit.check.problem.scoring import Target
    from labkit.check.problem.torch_model import TorchModel

_OUT_OF_MEMORY = ("allocate", "bad_alloc")
_SWEEP_SECONDS = 5
_LOUD, _MOST_LOUD = 1 << 14, 4
_NO_SUM = (
    "Sizes that do not agree, or add up, as those in --shapes do: the export does not run on them."
)


@dataclass
class Original(Outcome):
    """`samples` are all that later stages compare on: first the inputs, then other sizes."""

    problem: Problem
    samples: list[Sample] = field(default_factory=list)
    whole_range: bool = True
    """False if a size that the range promises could not be compared."""
    _refused: list[str] = field(default_factory=list)

    def run(self) -> "Original":
        problem, reference = self.problem, self.problem.reference
        if problem.torch is not None:
            self._add_what_torch_showed(problem.torch)
        if reference is None or self.findings:
            return self
        if names := reference.with_nan:
            node = _origin(problem.model, names[0], reference, lambda value: value.has_nan)
            inputs = "every kind of generated input" if problem.generated else "these inputs"
            nan = Difference(f"{names[0]!r} has NaN", node, where=inputs)
            self.findings = findings_of("reference", nan, node)
            return self
        self._add(Sample(problem.feeds, reference), self._torch(problem.feeds))
        for size in problem.sizes():
            self._try(size)
        resized = [sample.sizes for sample in self.samples[1:]]
        self._add_loudest(reference)
        if stream := problem.stream:
            for where, state in (
                ("the first call", stream.first),
                ("a late call", stream.states[-1]),
            ):
                feeds = problem.feeds | state
                own = Reference.of(problem.model, feeds, problem.workdir)
                self._add(Sample(feeds, own, BETWEEN, where), self._torch(feeds))
        if problem.torch is not None:
            self._hold_to_torch(problem.torch)
        if problem.noise:
            self.notes.append(
                f"Random nodes became the inputs {listed(problem.noise)}, so that results can be "
                "compared. The bundle draws new noise for each call."
            )
        if problem.torch is not None and not problem.torch.repeatable:
            self.gaps.append("The export against torch, which cannot be given the same noise.")
        if not any(array.any() for array in reference.outputs.values()):
            self.gaps.append("Any output but zero: on these inputs the model gives nothing else.")
        if empty := [name for name, array in reference.outputs.items() if not array.size]:
            self.gaps.append(f"The values of {empty}: on these inputs there are none.")
        if resized:
            self.notes.append(f"The inputs were also cropped or repeated to {'; '.join(resized)}.")
        if self._refused and not self.findings:
            self.notes.append(
                f"The model itself does not run at {'; '.join(self._refused)}, inside the range. "
                "Give the engine only sizes that the model takes."
            )
        return self

    def _hold_to_torch(self, torch: "TorchModel") -> None:
        """Wherever else the export may differ. Later stages need not repeat these."""
        kept, refused = len(self.samples), len(self._refused)
        if torch.repeatable:
            self._try_sizes(self.problem.sizes_outside_guards())
        if torch.repeatable and torch.traced:  # It does not record a size's use as a key.
            end = time.monotonic() + _SWEEP_SECONDS
            self._try_sizes(takewhile(lambda _: time.monotonic() < end, self.problem.every_size()))
        if torch.repeatable and self.problem.target:
            self._try_every_sample(self.problem.target)
        for feeds in _other_values(self.problem.feeds) if torch.traced else ():
            self._try_values(feeds)
        del self.samples[kept:], self._refused[refused:]
        self._add_what_torch_showed(torch)

    def _try_sizes(self, sizes: Iterable[Size]) -> None:
        problem = self.problem
        tried = [size.shapes for size in problem.sizes()]
        for size in sizes:
            if self.findings:
                return
            with suppress(UsageError, RunError):
                feeds = next(problem.resized_feeds(size.shapes))
                if size.shapes in tried or self._agrees(feeds):
                    continue
            self._try(size)

    def _try_every_sample(self, target: "Target") -> None:
        problem = self.problem
        for index in progress(range(1, len(target.data)), "torch"):
            if self.findings:
                return
            feeds, name = target.feeds(index), target.data.names[index]
            exported = None if target.has_original else target.data.read(index, "expected")
            try:
                if not self._agrees(feeds, exported):
                    reference = Reference.of(problem.model, feeds, problem.workdir)
                    self._add(Sample(feeds, reference, BETWEEN, name), self._torch(feeds))
            except UsageError as error:
                raise UsageError(f"in {name}, {error}") from error

    def _agrees(self, feeds: Feeds, exported: Feeds | None = None) -> bool:
        """A quick comparison with torch, which makes no allowance for ties."""
        exported = exported or self._run(feeds)
        answer = self._torch(feeds) or []
        outputs = dict(zip(exported, answer, strict=False))
        limit = tolerance_of(self.problem.model)
        return len(answer) == len(exported) and not faults(outputs, exported, limit)

    @cached_property
    def _run(self) -> Run:
        return self.problem.workdir.runner(runnable(self.problem.model))

    def _add_what_torch_showed(self, torch: "TorchModel") -> None:
        if torch.watch.problem:
            self.add_once(findings_of("state", torch.watch.problem, None))
        elif torch.constants.problem:
            self.add_once(findings_of("export", Difference(torch.constants.problem), None))

    def _try(self, size: Size) -> None:
        problem, sizes, known = self.problem, spell_sizes(size.shapes), len(self.findings)
        for feeds in problem.resized_feeds(size.shapes):
            answer = None
            fault: Exception | None = None
            try:
                reference = Reference.of(problem.model, feeds, problem.workdir)
            except RunError as error:
                fault = error
            try:
                answer = self._torch(feeds, graph_ran=fault is None)
            except UsageError as error:
                fault = error
            if fault is None:
                break
        if fault is not None:
            self._failed(size, fault, torch_ran=answer is not None)
        elif reference.with_nan and not (answer and all(np.isfinite(a).all() for a in answer)):
            self._skip(size, f"{reference.with_nan[0]!r} has NaN there, even in fp32")
        else:
            self._add(Sample(feeds, reference, size.kind, sizes), answer)
        shapes = {name: array.shape for name, array in feeds.items()}
        if problem.torch and answer and (line := problem.torch.guards.source_at(shapes)):
            self.findings[known:] = [replace(each, source=line) for each in self.findings[known:]]

    def _add_loudest(self, first: Reference) -> None:
        """The samples that come nearer to an overflow than the first does."""
        if (target := self.problem.target) is None:
            return
        louder = [
            (peak, index)
            for name, (peak, index) in target.peaks.items()
            if name in first.seen and peak > max(first.seen[name].peak, _LOUD)
        ]
        for index in list(dict.fromkeys(i for _, i in sorted(louder, reverse=True)))[:_MOST_LOUD]:
            feeds = target.feeds(index)
            reference = Reference.of(self.problem.model, feeds, self.problem.workdir)
            sample = Sample(feeds, reference, LOUDEST, target.data.names[index])
            self._add(sample, self._torch(feeds))

    def _try_values(self, feeds: Feeds) -> None:
        problem = self.problem
        with suppress(UsageError):  # The model itself may not take them.
            answer, where = self._torch(feeds, graph_ran=False), "other values"
            try:
                reference = Reference.of(problem.model, feeds, problem.workdir)
            except RunError as error:
                self.add_once(
                    findings_of("export", Difference(str(error), where=f" at {where}"), None)
                )
            else:
                self._add(Sample(feeds, reference, BETWEEN, where), answer)

    def _torch(self, feeds: Feeds, *, graph_ran: bool = True) -> list[np.ndarray] | None:
        torch = self.problem.torch
        return None if torch is None else torch.answer(feeds, graph_ran=graph_ran)

    def _add(self, sample: Sample, answer: list[np.ndarray] | None) -> None:
        """`answer` is torch's, if the model is a torch model."""
        problem, torch = self.problem, self.problem.torch
        if answer is not None and torch and torch.repeatable and not torch.constants.problem:
            found = self._judge(sample, answer)
            if not found and (
                evidence := evidence_in(problem.model, sample.feeds, problem.workdir)
            ):
                # Either may have taken the other side of a near-tie.
                again = torch.steered(sample.feeds, evidence, found.tolerance.nrmse)
                found = self._judge(sample, again)
            if not found:
                self._differs(torch, sample, found)
        if not sample.reference.with_nan:
            self.samples.append(sample)

    def _differs(self, torch: "TorchModel", sample: Sample, found: Comparison) -> None:
        from labkit.check.problem.torch_results import TorchResults

        results = TorchResults(torch, sample.feeds, found.tolerance.nrmse)
        wrong = next(name for name, each in found.outputs.items() if each.problem)
        node = _origin(self.problem.model, wrong, sample.reference, results.lacks)
        self.add_once(findings_of("export", Difference(found.problem, where=sample.where), node))

    def _judge(self, sample: Sample, answer: list[np.ndarray]) -> Comparison:
        outputs = dict(zip(sample.reference.outputs, answer, strict=True))
        return sample.reference.judge(outputs, tolerance_of(self.problem.model))

    def _failed(self, size: Size, fault: Exception, *, torch_ran: bool) -> None:
        said, sizes = str(fault), spell_sizes(size.shapes)
        in_torch = isinstance(fault, UsageError)
        if any(sign in said for sign in _OUT_OF_MEMORY):
            self._skip(size, "the CPU ran out of memory")
        elif not (in_torch or blames_inputs(fault)):
            self._skip(size, f"ONNX Runtime failed ({said})")
        elif torch_ran and breaks_a_sum(
            self.problem.asked | self.problem.asked_values, size.shapes
        ):
            if _NO_SUM not in self.gaps:
                self.gaps.append(_NO_SUM)
        elif size.promised or torch_ran:
            nodes = self.problem.model.graph.all_nodes()
            named = (n for n in nodes if f"'{n.name}'" in said or f"({n.name})" in said)
            node = next(named, None)
            who: Subject = "torch" if in_torch else "export" if torch_ran else "graph"
            failure = Failure("size", node.name if node else None, said, sizes, who)
            self.add_once(findings_of("failure", failure, node))
        else:
            self._refused.append(sizes)

    def _skip(self, size: Size, reason: str) -> None:
        self.gaps.append(f"The sizes {spell_sizes(size.shapes)}: {reason}.")
        self.whole_range &= not size.promised


def _other_values(feeds: Feeds) -> Iterator[Feeds]:
    """A trace holds one run's course, so its example cannot show what it froze.

    Integers are capped at their median: indices repeat, the longest row shrinks, and masks stay.
    """
    floats = {n: a for n, a in feeds.items() if a.dtype.kind == "f" and a.ndim}
    yield feeds | {name: np.flip(array) / 2 for name, array in floats.items()}
    if whole := {n: a for n, a in feeds.items() if a.dtype.kind == "i" and a.size > 1}:
        yield feeds | {n: a.clip(max=max(int(np.median(a)), 1)) for n, a in whole.items()}


def _origin(
    model: ir.Model, output: str, reference: Reference, is_wrong: Callable[[Activation], bool]
) -> ir.Node | None:
    """Follow the output back, to the node that makes a wrong value from right ones."""
    node = next(value for value in model.graph.outputs if value.name == output).producer()
    variable = set(variable_nodes(model))
    while node is not None:
        made = (value for value in reads(node) if value.producer() in variable)
        seen = ((value, reference.seen.get(value.name or "")) for value in made)
        source = next((value for value, found in seen if found and is_wrong(found)), None)
        if source is None:
            break
        node = source.producer()
    return node
