"""Stage 7: the metric on all samples. What misses it is widened; what is asked for is quantised."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import onnx_ir as ir

from labkit.check.findings import Outcome, findings_of, module_of
from labkit.check.gpu import GpuRun
from labkit.check.lowering import kept_in_parts, lowered, tolerance_of
from labkit.check.reference import runnable
from labkit.check.repair import Candidate
from labkit.check.target.eight_bits import Quantization
from labkit.check.target.scoring import Target, doubt, problem_of, score_rows, widened
from labkit.check.target.search import Layer, as_layers, fewest, ranked, say
from labkit.check.target.trial import score_variant
from labkit.errors import RewriteError, listed
from labkit.graph.analysis import node_names, variable_nodes
from labkit.graph.marks import EXACT, OUTSIDE, WIDE, mark, marked
from labkit.graph.precision import split
from labkit.graph.precision.arithmetic import operations, share_of
from labkit.graph.quantize import products, quantized
from labkit.graph.simplify import raise_opset
from labkit.metrics import Score
from labkit.records.check import QUANTIZABLE
from labkit.records.stored import Row
from labkit.rules.rule import Difference

_ON = {False: "CPU", True: "engine"}
Variant = Callable[[Collection[str]], ir.Model]
"""The graph with these nodes left out of the narrow type."""


@dataclass
class TargetRun(Outcome):
    """It changes `candidate`. `on_gpu` ends as the run of the engine that is shipped, if any."""

    candidate: Candidate
    target: Target
    on_gpu: GpuRun | None
    quantization: Quantization | None
    deadline: float
    obstacle: str | None = None
    metrics: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)
    quantized_share: float | None = None
    gain: float | None = None
    """The quantised engine's speed-up over the fp16 one."""
    scores: list[Score] = field(default_factory=list)
    """Of the last thing that was judged."""

    def run(self) -> "TargetRun":
        candidate, tested = self.candidate, self.candidate.tested
        if self.target.has_original:
            scores = self.target.score(tested.workdir.runner(runnable(tested.model)))
            self._record("the model as it is, CPU", scores)
            if problem_of(scores):
                self._find("Against the reference", scores)
                self.obstacle = "the file itself is that far from the reference"
        if not (self.obstacle or (self.on_gpu or candidate).obstacle):
            self._meet_in_floats()
            if self.quantization and not self.obstacle:
                self._quantize(self.quantization)
        if not problem_of(self.scores):
            self.gaps += [gap for gap in map(doubt, self.scores) if gap][:1]
        return self

    def _meet_in_floats(self) -> None:
        candidate, base, engine = self.candidate, self.candidate.repaired, self.on_gpu is not None
        precision, applied = candidate.in_16_bits.precision, candidate.applied
        self._record(f"{applied}, {_ON[engine]}", scores := self._score(base, engine))
        if not problem_of(scores):
            return
        if not marked(base.graph, OUTSIDE):  # A conversion may lose the marks.
            with suppress(RewriteError):
                base = newer if raise_opset(newer := base.clone(), split.OPSET) else base

        def variant(left_out: Collection[str]) -> ir.Model:
            mark(copy := base.clone(), WIDE if precision == "bf16" else EXACT, left_out)
            return copy

        def alone(layer: Layer) -> ir.Model:
            narrow = lowered(base, precision, candidate.keep | node_names(base) - {*layer})
            return runnable(narrow, rounding=True)

        names = [node.name or "" for node in variable_nodes(base)]
        left_out = self._search(names, variant, alone, f"{applied} and fp32", 1, engine)
        worst = next(node for node in base.graph if node.name == self.layers[0]["nodes"][0])
        self._find(f"In {applied}", scores, worst)
        if left_out is None:
            self.obstacle = "the metric is missed even with every node in fp32"
        else:
            candidate.repairs.append(f"Gave fp32 to the most harmful nodes: {listed(left_out)}.")
            self._adopt(variant(left_out), engine)

    def _quantize(self, asked: Quantization) -> None:
        candidate, base, precision = self.candidate, self.candidate.repaired, asked.precision
        workdir, in_fp16 = candidate.tested.workdir, self.on_gpu
        wide = kept_in_parts(base, candidate.keep) | {*marked(base.graph, EXACT)}
        wide |= {*marked(base.graph, OUTSIDE)}
        nodes = [node for node in products(base, weighted=True) if node.name not in wide]
        kinds = sorted({node.op_type for node in nodes} & {*(asked.operators or QUANTIZABLE)})
        failing = [k for k in kinds if not asked.works(k, workdir, on_gpu=in_fp16 is not None)]
        if failing:
            fault = f"This TensorRT is not seen to get {precision} {' or '.join(failing)} right"
            if asked.operators:
                self.gaps.append(f"Any {precision} engine. {fault}, so the graph is for another.")
            else:
                kinds = [kind for kind in kinds if kind not in failing]
                self.notes.append(f"{fault}, so those nodes stay in fp16.")
        if not (names := [node.name or "" for node in nodes if node.op_type in kinds]):
            self.notes.append(f"{precision} was not applied: no layer with weights can take it.")
            return
        say(f"calibrating {len(names)} layers", self.deadline)
        ranges, how = asked.best_ranges(base, names, self.target, workdir)
        engine = in_fp16 is not None and not (failing and asked.operators)

        def variant(left_out: Collection[str]) -> ir.Model:
            chosen = {*names} - {*left_out}
            return quantized(base, precision, chosen, ranges) if chosen else base

        self.notes.append(how)
        before = len(self.metrics), self.scores
        left_out = self._search(
            names,
            variant,
            lambda layer: variant({*names} - {*layer}),
            f"{precision} and fp16",
            0,
            engine,
        )
        if left_out is None or len(left_out) == len(names):
            self._find(f"In {precision}", self._score(variant(()), engine))
            self.metrics, self.scores = self.metrics[: before[0]], before[1]
            candidate.repairs.append(
                f"No layer is in {precision}: none was seen to meet the metric."
            )
            return
        graph, analysis = variant(left_out), candidate.in_16_bits
        simulated = lowered(graph, "fp16", candidate.keep)
        errors = [analysis.rounded(simulated, s).comparison.nrmse or 0 for s in analysis.samples]
        analysis.tolerance = widened(tolerance_of(graph), max(errors))
        self._adopt(graph, engine)
        seen = analysis.samples[0].reference.seen
        work = {node.name: operations(node, seen) for node in products(base)}
        self.quantized_share = sum(work[n] for n in {*names} - {*left_out}) / sum(work.values())
        if left_out:
            self.notes.append(f"To meet the metric, these stay in fp16: {listed(left_out)}.")
        if in_fp16 and self.on_gpu and not self.on_gpu.obstacle:
            self.gain = self.on_gpu.set_beside(in_fp16, "fp16")

    def _search(
        self,
        names: list[str],
        variant: Variant,
        alone: Callable[[Layer], ir.Model],
        label: str,
        start: int,
        engine: bool,
    ) -> list[str] | None:
        """The nodes to leave out, or None if nothing helps. `alone` narrows one layer only."""
        tested, base = self.candidate.tested, self.candidate.repaired
        halfway = (time.monotonic() + self.deadline) / 2
        harms = ranked(
            as_layers(names),
            lambda one: self.target.harm(tested.workdir.runner(alone(one))),
            halfway,
        )

        def first(count: int) -> list[str]:
            return [name for layer in list(harms)[:count] for name in layer]

        @cache
        def scores(on_engine: bool, count: int) -> list[Score]:
            found = self._score(variant(first(count)), on_engine)
            thin = ", with no margin" * (not all(score.has_margin for score in found))
            outcome = problem_of(found) or f"the metric is met{thin}"
            say(f"{label}, {count} layers left out, {_ON[on_engine]}: {outcome}", self.deadline)
            return found

        def enough(on_engine: bool, margin: bool, count: int) -> bool:
            found = scores(on_engine, count)
            return all(score.has_margin if margin else not score.problem for score in found)

        # The first count that passes is often a lucky one, so a margin is sought for other inputs.
        count = fewest(partial(enough, False, True), start, len(harms), self.deadline)
        if count in (None, len(harms)):
            count = fewest(partial(enough, False, False), start, len(harms), self.deadline)
        if engine and count is not None:  # The CPU has narrowed it down, and an engine decides.
            count = fewest(partial(enough, True, False), count, len(harms), self.deadline)
        for place in (False, True)[: 1 + engine] if count is not None else ():
            self._record(f"{label}, {_ON[place]}", scores(place, count))
        seen = self.candidate.analysis.samples[0].reference.seen
        nodes = {node.name: node for node in variant(names).graph}
        self.layers = [
            {"nodes": list(layer), "harm": harm, "share": share_of(base, layer, seen)}
            | {"module": module_of(nodes[layer[0]]), "left_out": count is None or rank < count}
            for rank, (layer, harm) in enumerate(harms.items())
        ]
        if time.monotonic() > self.deadline or None in harms.values():
            self.notes.append("The time budget ran out. A larger one may leave out fewer layers.")
        return None if count is None else first(count)

    def _score(self, graph: ir.Model, engine: bool) -> list[Score]:
        return score_variant(graph, self.candidate, self.target, engine=engine)

    def _adopt(self, graph: ir.Model, engine: bool) -> None:
        self.candidate.adopt(graph)
        if not (earlier := self.on_gpu):
            return
        self.findings += earlier.findings
        tolerance = self.candidate.in_16_bits.tolerance or earlier.tolerance
        budget = max(0, self.deadline - time.monotonic())
        self.on_gpu = (
            GpuRun(self.candidate, earlier.gpu, budget, tolerance).run() if engine else None
        )
        if self.candidate.repaired is not graph:  # Its engine had to be repaired.
            self._record("repaired, engine", scores := self._score(self.candidate.repaired, True))
            self.obstacle = "the repaired engine misses the metric" if problem_of(scores) else None

    def _record(self, what_ran: str, scores: list[Score]) -> None:
        self.metrics += score_rows(what_ran, scores)
        self.scores = scores

    def _find(self, where: str, scores: list[Score], node: ir.Node | None = None) -> None:
        missed = next((score for score in scores if score.problem), scores[0])
        more = f"The worst sample is {missed.worst_sample}." * (
            missed.samples > 1 and not missed.fault
        )
        more += f" This {node.op_type} does the most harm." if node else ""
        difference = Difference(missed.problem, node, where=where, growth=more.strip())
        self.findings += findings_of("metric", difference, node)
