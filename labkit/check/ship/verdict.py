"""The verdict, which is computed from the history of the search and changes nothing in it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from labkit.base.advice import for_the_caller
from labkit.base.records.check import CheckResult, Finding, Status, final_metrics, in_a_sentence
from labkit.check.problem.findings import findings_of, module_of
from labkit.check.search.history import ENGINE, Compared, History, Scored, Timed
from labkit.check.search.refusals import Inquiry
from labkit.check.search.stages import Repeat, Stages
from labkit.check.ship import notes, tables, told
from labkit.check.ship.output import EXPORTED, QUANTIZED, REPAIRED
from labkit.check.ship.profile import profile_rows, ways_to_cut
from labkit.graph.analysis import OUTSIDE, marked, narrow_floats, nodes_inside
from labkit.graph.guards import add_guards
from labkit.graph.precision.arithmetic import operations, share_of
from labkit.graph.precision.convert import fp32_nodes
from labkit.graph.precision.fragile import LARGEST
from labkit.graph.quantize import products
from labkit.graph.rules.rule import Failure
from labkit.graph.subgraphs import ending_in

# Two engines are timed apart, so a smaller gain may be drift.
_WORTHWHILE = 1.05


def obstacle_in(stages: Stages, history: History) -> str | None:
    """Why this history has no graph to ship."""
    stuck = history.stuck
    if isinstance(stuck, Scored) and stuck.recipe is None:
        return "the file itself is that far from the reference"
    if stages.hopeless:
        return f"labkit has no repair that keeps the results for {', '.join(stages.hopeless)}"
    if stages.board.lacks("tensorrt"):
        return "there is no TensorRT here to build it with"
    if isinstance(stuck, Scored):
        return "the metric is missed even with every node in fp32"
    if isinstance(stuck, Compared) and stuck.what_ran == ENGINE:
        if stuck.failure:
            return "the engine does not run"
        return "the fault shows only in the engine, and no change to it was right"
    if isinstance(stuck, Compared):
        if stuck.failure:
            return stuck.failure.message
        wrong = next(each for each in stuck.judged if not each)
        return f"the best attempt differs from the original ({wrong.comparison.problem})"
    if stuck is not None:
        return history.cause or "TensorRT refuses the graph, and no change to it helps"
    if stages.has_faults and not stages.bench.samples:
        return f"nothing could verify one: {stages.problem.no_reference}"
    return None


class Verdict:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.history, self.bench = stages, stages.final, stages.bench
        self.recipe, self.model = self.history.recipe, stages.problem.model
        self.obstacle = obstacle_in(stages, self.history)
        # A GPU that cannot be used must not pass for a machine that has none.
        self._unusable = stages.board.lacks("gpu") if stages.board.gpu else None
        if self._unusable:
            self.obstacle = self.obstacle or "this machine's GPU could not verify one"
        self.graph = self.bench.lowered(replace(self.recipe, bounds=()))
        """As it is shipped, or would have been, but without the bundle's guards."""
        self._source = self.bench.graph(self.recipe)
        self._modules = {node.name or "": module_of(node) for node in self.model.graph.all_nodes()}

    @cached_property
    def built(self) -> Inquiry | None:
        """TensorRT's answer on the graph that is shipped, if one is."""
        if self.obstacle:
            return None
        whole = bool(self.stages.gpu or self.findings)
        return self.stages.builder(self.recipe, whole=whole).inquiry

    @cached_property
    def findings(self) -> list[Finding]:
        stages = self.stages
        found = [*stages.as_written.findings, *stages.lost_digits.findings]
        found += told.findings_in(self.history, self.bench, self._floats)
        if self._unusable:
            found += findings_of("failure", Failure("gpu", None, self._unusable), None)
        if self.history.stuck is not None and not found:
            found = findings_of("failure", Failure("builder", None, self.obstacle or ""), None)
        return found

    @cached_property
    def ships(self) -> bool:
        """A repair that TensorRT has only parsed is not shipped. A quantised graph may be."""
        if self.built is None:
            return False
        return not (self.built.unbuilt and self.findings and not self.recipe.quantized)

    @cached_property
    def _floats(self) -> str:
        return notes.precision_of(self.model, self.recipe.floats, self.model)

    def graphs(self) -> dict[str, ir.Model]:
        """Those to write beside the result, by file name."""
        problem, graphs = self.stages.problem, {}
        if problem.torch is not None:
            graphs[EXPORTED] = problem.as_read
        if self.ships and self.recipe.quantized:
            graphs[QUANTIZED] = self.graph
        if self.ships and self.findings and not self.recipe.outside:
            graphs[REPAIRED] = self.graph
        if settings := [bound for bound in self.recipe.bounds if bound.kind == "setting"]:
            for name in graphs.keys() - {EXPORTED}:  # Other values would give plausible numbers.
                add_guards(guarded := self.graph.clone(), settings)
                graphs[name] = ending_in(guarded, guarded.graph.outputs[:-1])
        return graphs

    def result(self, asked: str, folder: Path) -> CheckResult:
        """`asked` is the precision that the user gave."""
        stages, history, problem = self.stages, self.history, self.stages.problem
        result = CheckResult(problem.label, asked, folder, environment=stages.board.as_dict())
        result.inputs = problem.describe_inputs()
        result.notes = list(dict.fromkeys(notes.notes(stages)))
        result.not_checked = list(map(self._worded, dict.fromkeys(notes.gaps(stages, self.built))))
        result.moves = tables.move_rows(history)
        result.comparisons = tables.comparison_rows(tables.compared_in(history))
        result.metrics = tables.metric_rows(history, self._floats)
        result.layers = tables.layer_rows(history, self.bench)
        self._add_precision(result)
        self._add_times(result)
        result.findings = list(self._with_states())
        if self.ships:
            self._add_repairs(result)
        result.status, outcome = self._outcome(result)
        result.verdict = self._worded(" ".join([outcome, *_figures(result)]))
        result.notes = list(map(self._worded, result.notes))
        return result

    @property
    def _product(self) -> str | None:
        """Without a sample there is no test to put in a bundle."""
        if not self.ships:
            return None
        return "the bundle" if self.bench.samples else REPAIRED

    def _worded(self, text: str) -> str:
        """With a node's torch module in its place, and the advice in the caller's terms."""
        named = re.sub(r"(?<=')[^'\s]+(?=')", lambda at: self._modules.get(at[0]) or at[0], text)
        return for_the_caller(named)

    def _with_states(self) -> Iterator[Finding]:
        outside = {node.name for node in self._source.graph.all_nodes()}
        outside -= {node.name for node in nodes_inside(self._source)}
        if outside and outside.isdisjoint(found.node for found in self.findings):
            outside.add(None)  # So it is there for a fault of the whole model.
        for found in self.findings:
            worded = replace(found, message=self._worded(found.message), repaired=self.ships)
            yield replace(worded, outside=self.ships and found.node in outside)

    def _add_precision(self, result: CheckResult) -> None:
        recipe, source, graph, asked = self.recipe, self._source, self.graph, self.recipe.floats
        # A finding was met in the precision that was asked for, even if its repair leaves none.
        tried = asked if self.findings or narrow_floats(graph) else "fp32"
        result.applied = notes.precision_of(self.model, tried, graph)
        if asked != "fp32" and asked not in result.applied:
            already = narrow_floats(self.model)
            reason = f"is already in {result.applied}" if already else "has to stay in fp32"
            result.notes.append(f"{asked} was not applied: all of this graph {reason}.")
        if asked != "fp32" or recipe.fp32:
            result.kept_fp32 = fp32_nodes(graph)
        seen = next(iter(self.bench.activations(recipe)), {})
        result.fp32_share = notes.fp32_share(source, graph, seen)
        if largest := notes.largest_in_fp16(source, graph, self.bench.loudest(recipe)):
            result.fp16_peak, node = largest
            peak = f"{result.fp16_peak:.3g} of {LARGEST:.0f}"
            result.notes.append(f"The largest fp16 value is {peak}, in {node!r}.")
        if recipe.quantized:
            work = {node.name: operations(node, seen) for node in products(source)}
            narrow = recipe.quantized - recipe.fp32 - recipe.exact - recipe.outside
            result.quantized_share = sum(work.get(name, 0) for name in narrow) / sum(work.values())
        if inquiry := self.built or self.stages.asked.inquiry:
            result.tensorrt_warnings = inquiry.warnings

    def _add_times(self, result: CheckResult) -> None:
        timed, gpu = list(self.history.all(Timed)), self.stages.board.gpu
        if not (gpu and timed and self.history.engine() and self.ships):
            return
        result.timings = tables.timing_rows(timed[-1], gpu.name)
        result.outside_ms = timed[-1].outside_ms
        result.profile = profile_rows(timed[-1], self._source, self._modules)
        result.to_cut = list(map(self._worded, ways_to_cut(timed[-1], result)))
        ours = tables.fastest_engine(result.timings)
        in_fp16 = tables.fastest_engine(tables.timing_rows(timed[0], gpu.name))
        if len(timed) > 1 and ours and in_fp16:
            result.timings.append(in_fp16 | {"name": f"fp16 {in_fp16['name']}"})
            result.speedup_over_fp16 = in_fp16["gpu_ms"] / ours["gpu_ms"]

    def _add_repairs(self, result: CheckResult) -> None:
        source = self._source
        if outside := marked(source.graph, OUTSIDE):
            causes = {found.node for found in self.findings}
            result.outside = sorted(outside, key=lambda name: name not in causes)
            inside = {node.name or "" for node in nodes_inside(source)}
            seen = self.bench.activations(self.recipe)[0]
            result.outside_share = max(0, 1 - share_of(source, inside, seen)) if inside else 1
        if self.findings or outside or isinstance(self.stages, Repeat):
            wide = {*result.kept_fp32, *self.recipe.fp32}
            if not self.recipe.fp32 and result.fp32_share == 1:
                wide = set()
            result.changes = list(notes.changes(self.recipe, source, wide, self._modules))
            if narrow_floats(self.graph):
                result.changes.append(f"The rest is in {result.applied}.")

    def _outcome(self, result: CheckResult) -> tuple[Status, str]:
        board, count, built = self.stages.board, len(result.findings), self.built
        problems = f"{count} {'problem' if count == 1 else 'problems'} in {result.applied}"
        obstacle = self.obstacle or (built and built.unbuilt)
        if self.findings and not self.ships:
            return "failed", f"Not ready: {problems}. Nothing can be shipped, as {obstacle}."
        if obstacle and not self.recipe.quantized:
            return "partial", f"No problem was found, but no engine was built: {obstacle}."
        compared, whole_range = self.history.engine(), self.stages.original.whole_range
        ran, what = bool(compared and compared.judged), "hybrid" if result.outside else "engine"
        proof = "No engine was compared on a GPU, so its numbers are still unproven."
        if ran and board.gpu:
            proof = f"On {board.gpu.name}, the {what} matches the fp32 reference."
        if not whole_range:
            proof += " Part of the range could not be checked."
        builds = "builds" if built and built.folder else "parses"
        builds += f" on {board.tensorrt.flavour} {board.tensorrt.version}"
        advice = _keep_the_original(result) if result.slower else f"Use {self._product}."
        if result.outside:
            cause = f": {problems}" if count else ""
            found = f"TensorRT cannot run all of the model{cause}. {_hybrid(result)}"
            return "hybrid", f"{found} {proof} {advice}"
        if self.findings:
            if not ran and any(tables.compared_in(self.history)):
                builds = f"matches the original on the CPU, and {builds}"
            found = f"Do not build the model as it is: {problems}. Its repair {builds}."
            return "repaired", f"{found} {proof} {advice}"
        found = "No problem was found"
        if isinstance(self.stages, Repeat):
            found = "The earlier recipe holds"
        said = f"{found} in {result.applied}: it {builds}. {proof}"
        if self.ships and self.bench.samples:
            said += f" {advice}"
        return "passed" if ran and whole_range else "partial", said


def _hybrid(result: CheckResult) -> str:
    count, share = len(result.outside), _part(result.outside_share or 0).lower()
    nodes = "1 node" if count == 1 else f"{count:,} nodes"
    timed = f" and {result.outside_ms:.3g} ms of each call" if result.outside_ms else ""
    return f"A hybrid runs {nodes} outside it, with {share} of the arithmetic{timed}."


def _keep_the_original(result: CheckResult) -> str:
    ours = result.speed or {}
    way, _, graph = ours["over"].partition(" + ")
    if way == "torch" and "16" in result.applied:
        way += " under autocast"
    if graph:
        way += " with a CUDA graph"
    gain = f"{1 / ours['speedup']:.3g}× as fast"
    return f"Do not use the bundle: keep the original in {way}, which is {gain}."


def _figures(result: CheckResult) -> Iterator[str]:
    if final := final_metrics(result.metrics):
        yield in_a_sentence(final)
    if result.quantized_share is not None:
        yield f"{_part(result.quantized_share)} of the products' work is in {result.precision}."
    if (gain := result.speedup_over_fp16) is not None:
        better = ", so fp16 is the better choice" if gain < _WORTHWHILE else ""
        yield f"The engine is {gain:.2f}× as fast as in fp16{better}."
    if result.fp32_share is not None and result.status != "failed":
        yield f"{_part(result.fp32_share)} of the arithmetic stays in fp32."


def _part(share: float) -> str:
    rounded = "Under 1%" if share < 0.01 else "Over 99%" if share > 0.99 else f"{share:.0%}"
    return {0.0: "None", 1.0: "All"}.get(share, rounded)
