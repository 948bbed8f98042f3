"""Asking TensorRT about a graph: building its parts, and finding every node that it refuses."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir

from labkit.base.files import digest
from labkit.base.records.bundle import ENGINE, GRAPH
from labkit.base.records.check import Finding
from labkit.base.records.engine import record_path
from labkit.base.shapes import Profile, ShapeRange
from labkit.check.problem.definition import Problem
from labkit.check.problem.findings import findings_of, module_of, source_line
from labkit.check.problem.reference import choosing, runnable
from labkit.check.problem.sizes import spell_sizes
from labkit.check.search.bisection import first_wrong
from labkit.engine.inquiry import Answer, ask
from labkit.errors import CrashError, HangError, LabkitError, RunError
from labkit.graph.activation_ranges import Activation
from labkit.graph.analysis import (
    DATA_SIZED,
    OUTSIDE,
    holds_few,
    is_sequence,
    marked,
    nodes_inside,
    static_shape,
    variable_nodes,
    without_provenance,
)
from labkit.graph.model_file import save_whole, written_hash
from labkit.graph.partition import alternate
from labkit.graph.rewriting import Rewriter
from labkit.graph.rules.registry import RULES, explain
from labkit.graph.rules.rule import Failure, Misreading
from labkit.graph.shapes import pinned, predicted_sizes
from labkit.graph.subgraphs import apart, ending_in, without

_BUILDS_KEPT, _BYTES_KEPT = 6, 1 << 29  # More are kept if they are small, as a hybrid has many.
MOST_ROUNDS = 30
# The builder's time grows nearly with the square of the nodes. Past the first number, it is asked
# about pieces of the second wherever no engine is needed.
MOST_AT_ONCE, PIECE = 2000, 400
_SHORT_PIECE, _SECONDS_FOR_A_PIECE = 60, 20
_REACH = {"MIN": 1 / 4, "MAX": 4}  # How far beyond those seen an engine takes a predicted size.
_ALONE = "labkit_lone_node"
_UNKNOWN_SIZE = "Some nodes after a refused one: the size of its result is not known."
# Where in NVIDIA's own source an error arose says nothing to a user.
_NVIDIAS_SOURCE = re.compile(r"\s+In \w+ at \S+:\d+|\[\w+\.cpp::\w+::\d+\] ")
# How BuildError begins. A finding names the node itself.
_OUR_BEGINNING = re.compile(r"^TensorRT\S* \S+ (refused|could not \w+) (the graph|node '.*?'.*?): ")
_INCONSISTENT = re.compile(
    r"Profile k(MIN|OPT|MAX) values are not self-consistent\. (?:\w+ (\S+): )?"
)


def ask_in_parts(
    graph: ir.Model, problem: Problem, profile: Profile, folder: Path | None, *, draft: bool = False
) -> Answer:
    """Without a `folder`, TensorRT only parses. A `draft` is not meant to be run."""
    outside = marked(graph.graph, OUTSIDE)
    if outside or (problem.reference and predicted_sizes(graph)):
        return _in_turns(graph, alternate(graph, outside), problem, profile, folder)
    if folder and problem.reference and (sized := marked(graph.graph, DATA_SIZED)):
        parts = alternate(graph, sized)  # So that the fixed part can still be a CUDA graph.
        if [is_sized for is_sized, _ in parts] == [False, True]:
            engines = [(False, part) for _, part in parts]
            if not (answer := _in_turns(graph, engines, problem, profile, folder)).refusals:
                return answer
            _empty(folder)
    return ask_whole(graph, problem, profile, folder and folder / ENGINE, draft=draft)


def ask_whole(
    graph: ir.Model, problem: Problem, profile: Profile, plan: Path | None, *, draft: bool = False
) -> Answer:
    """A graph that was built lately is not built again."""
    workdir, builds = problem.workdir, problem.workdir.builds
    with workdir.written(without_provenance(graph)) as path:
        key = digest([written_hash(path), profile, problem.values])
        if plan is None or key not in builds or (builds[key][0].draft and not draft):
            own = plan and workdir.new_path(".plan")
            try:
                answer: Answer = workdir.worker.call(ask, path, profile, problem.values, own, draft)
            except CrashError as error:
                return Answer(
                    [Failure("crash", None, str(error))], hung=isinstance(error, HangError)
                )
            except RunError as error:  # The bindings raise what they do not log.
                workdir.require_room(error)
                return Answer([Failure("builder", None, str(error))])
            if plan is None or own is None or not own.exists():
                return answer
            builds[key] = answer, own
    answer, own = builds[key] = builds.pop(key)
    os.link(own, plan)
    os.link(record_path(own), record_path(plan))
    size = sum(file.stat().st_size for _, file in builds.values())
    if len(builds) > _BUILDS_KEPT and size > _BYTES_KEPT:
        builds.pop(next(iter(builds)))[1].unlink()
    return answer


def _in_turns(
    graph: ir.Model,
    parts: list[tuple[bool, ir.Model]],
    problem: Problem,
    profile: Profile,
    folder: Path | None,
    reach: Mapping[str, float] = _REACH,
) -> Answer:
    (ranges, sizes), all_ = _declare_cuts(graph, parts, problem, reach), Answer()
    with_sizes = replace(problem, asked_values=problem.asked_values | sizes)
    if folder and predicted_sizes(graph):  # Past an engine's range, its nodes are taken from here.
        save_whole(without_provenance(graph), folder / GRAPH)
    for number, (outside, part) in enumerate(parts, 1):
        file = folder and folder / f"part{number:03}{'.onnx' if outside else '.plan'}"
        if outside and file:
            save_whole(without_provenance(part), file)
        elif not outside:
            one = ask_whole(part, with_sizes, profile | ranges, file)
            all_.refusals.extend(one.refusals)
            all_.misreadings.extend(one.misreadings)
            all_.warnings.extend(one.warnings)
            all_.profile.update({n: x for n, x in one.profile.items() if n not in ranges | sizes})
            all_ = replace(all_, unbuilt=all_.unbuilt or one.unbuilt, hung=all_.hung or one.hung)
    too_far = {said[1] for said in map(_INCONSISTENT.match, all_.warnings) if said} & reach.keys()
    if too_far and predicted_sizes(graph):  # Something else bounds the size, as an input's length.
        nearer = {end: factor for end, factor in reach.items() if end not in too_far}
        _empty(folder)
        return _in_turns(graph, parts, problem, profile, folder, nearer)
    return all_


def _empty(folder: Path | None) -> None:
    for file in list(folder.iterdir()) if folder else ():
        file.unlink()


def _declare_cuts(
    graph: ir.Model,
    parts: list[tuple[bool, ir.Model]],
    problem: Problem,
    reach: Mapping[str, float],
) -> tuple[Profile, Profile]:
    """Give what crosses a type. Returns the ranges of its shapes, and of what may be sizes.

    Runs on the CPU show them.
    """
    made = {value.name for node in graph.graph for value in node.outputs}
    unknown = [
        (outside, value)
        for outside, part in parts
        for value in part.graph.inputs
        if value.name in made
        and not (value.dtype and (outside or (static_shape(value) and not holds_few(value))))
    ]
    runs = _runs(graph, {value.name for _, value in unknown}, problem, reach) if unknown else []
    ranges, sizes = Profile(), Profile()
    for outside, value in unknown:
        if not all(value.name in seen for seen in runs):
            raise RunError(f"cannot cut the graph at {value.name!r}, which is not a tensor")
        name = value.name or ""
        found = [seen[name] for seen in runs]
        value.dtype = value.dtype or ir.DataType.from_numpy(found[0].dtype)
        if not outside:
            ranges[name] = low, _, high = _range_of([each.shape for each in found])
            value.shape = ir.Shape([a if a == b else None for a, b in zip(low, high, strict=True)])
            if holds_few(value) and found[0].dtype.kind == "i":
                sizes[name] = _range_of([x.values.ravel() for x in found if x.values is not None])
    return ranges, sizes


def _runs(
    graph: ir.Model, names: set[str | None], problem: Problem, reach: Mapping[str, float]
) -> list[dict[str, Activation]]:
    """Up to these values: at the ends of the range, and with predicted sizes far past theirs."""
    exact, sizes = runnable(graph), [value.name or "" for value in predicted_sizes(graph)]
    ends = [v for node in exact.graph for v in node.outputs if v.name in {*names, *sizes}]
    ending_in(exact, ends)
    runs = [(feeds, problem.workdir.run(exact, feeds)) for feeds in problem.corners]
    found = [run.seen for _, run in runs]
    read = any(value.uses() for value in ends if value.name in sizes)
    for factor in reach.values() if sizes else ():
        end = min if factor < 1 else max
        feeds, run = end(runs, key=lambda pair: sum(pair[1].outputs[n].sum() for n in sizes))
        own = {name: run.outputs[name] for name in sizes}
        taken = {name: np.asarray(np.ceil(x * factor), x.dtype) for name, x in own.items()}
        with suppress(RunError):  # The model does not run so, and the range is the narrower.
            seen = problem.workdir.run(choosing(exact, taken), feeds).seen if read else run.seen
            found.append(seen | {name: Activation.of(array) for name, array in taken.items()})
    return found


def _range_of(rows: Sequence[Any]) -> ShapeRange:
    """With the first as its opt."""
    table = np.array(rows, int)
    low, first, high = (tuple(row.tolist()) for row in (table.min(0), table[0], table.max(0)))
    return low, first, high


@dataclass
class Inquiry:
    """Asks about `model`, which is the model's graph or a variant with the same inputs."""

    model: ir.Model
    problem: Problem
    findings: dict[tuple[str, str | None], Finding] = field(default_factory=dict)
    folder: Path | None = None
    """The engine, or a hybrid's parts, if the whole graph built."""
    unbuilt: str | None = None
    """Why there is none, if nothing was refused."""
    hung: bool = False
    draft: bool = False
    """Whether it was built in pieces or in haste, so that an engine takes another build."""
    profile: Profile = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """TensorRT's own, from the build of the whole graph."""
    refusals: list[Failure] = field(default_factory=list)
    _refused: set[str] = field(default_factory=set)
    _alone: dict[str, list[Failure]] = field(default_factory=dict)

    def run(self, *, whole: bool) -> "Inquiry":
        """Unless it has to be built `whole`, a large graph is first built in pieces."""
        if whole or (answer := self._in_pieces()) is None:
            folder = self.problem.workdir.new_folder()
            answer = self.ask(self.model, self.problem.profile, folder, draft=not whole)
            self.folder = None if answer.refusals or answer.unbuilt else folder
        self.profile, self.unbuilt, self.draft = answer.profile, answer.unbuilt, answer.draft
        self.warnings = [_NVIDIAS_SOURCE.sub("", warning) for warning in answer.warnings]
        graph = self.model
        for _ in range(MOST_ROUNDS):
            if answer.hung:  # Every step of a bisection could take as long again.
                self.hung = True
                self._note(answer.refusals[0])
                self._place_the_hang()
                return self
            for misreading in answer.misreadings:
                self._note_misreading(misreading)
            if not answer.refusals or not self._note_refusals(answer.refusals, graph):
                break
            graph = without(self._pinned, self._refused, self._seen)
            if len(graph.graph) + len(self._refused) < len(self.model.graph) and not self._seen:
                self.gaps = list(dict.fromkeys([*self.gaps, _UNKNOWN_SIZE]))
            if not graph.graph.outputs:
                break
            answer = self._try(graph, build=True) or Answer()
        else:
            self.gaps.append(
                f"Further refusals: TensorRT was asked {MOST_ROUNDS} times, and no more."
            )
        self._try_other_sizes()
        return self

    @property
    def found(self) -> list[Finding]:
        return list(self.findings.values())

    def ask(
        self, graph: ir.Model, profile: Profile, folder: Path | None, *, draft: bool = True
    ) -> Answer:
        return ask_in_parts(graph, self.problem, profile, folder, draft=draft)

    def builds_as_one(self) -> bool:
        """Whether TensorRT takes the nodes that are marked as outside, the refused ones apart."""
        graph = without(self._pinned, self._refused, self._seen) if self._refused else self.model
        plan = self.problem.workdir.new_path(".plan")
        with suppress(LabkitError):
            return not ask_whole(
                graph, self.problem, self.problem.profile, plan, draft=True
            ).refusals
        return False

    def inconsistencies(self) -> list[Finding]:
        """The ends of the range at which TensorRT has seen that the sizes do not add up."""
        findings = []
        for said in filter(None, map(_INCONSISTENT.match, self.warnings)):
            node, end = self._nodes.get(said[2]), ("MIN", "OPT", "MAX").index(said[1])
            sizes = spell_sizes({name: three[end] for name, three in self.profile.items()})
            failure = Failure("size", said[2], said.string, sizes, "profile")
            findings += findings_of("failure", failure, node)
        return findings

    @cached_property
    def _nodes(self) -> dict[str | None, ir.Node]:
        return {node.name: node for node in self.model.graph.all_nodes()}

    @cached_property
    def _pinned(self) -> ir.Model:
        return pinned(self.model, {name: a.shape for name, a in self.problem.feeds.items()})

    @cached_property
    def _seen(self) -> dict[str, Activation]:
        return self.problem.reference.seen if self.problem.reference else {}

    def _in_pieces(self) -> Answer | None:
        """None if the graph is small, or if a piece is refused: then only the whole can tell."""
        if len(self.model.graph) <= MOST_AT_ONCE:
            return None
        nodes = variable_nodes(self._pinned)
        if len(nodes) <= MOST_AT_ONCE:
            return None
        parsed = self.ask(self.model, self.problem.profile, None)
        if parsed.refusals:
            return parsed
        for start in range(0, len(nodes), PIECE):
            piece = apart(nodes[start : start + PIECE], self.model, self._seen)
            answer = None if piece is None else self._try(piece, build=True)
            if answer is None or answer.refusals or answer.unbuilt:
                return None
        reason = (
            f"its {len(nodes):,} nodes parse and build in pieces of {PIECE}, and the whole, which "
            "takes far longer, is built only to be run or repaired"
        )
        return replace(parsed, unbuilt=reason, draft=True)

    def _place_the_hang(self) -> None:
        """The line in the middle of the first short piece that hangs by itself."""
        nodes, workdir = variable_nodes(self._pinned), self.problem.workdir
        for start in range(0, len(nodes), _SHORT_PIECE // 2):
            piece = apart(own := nodes[start : start + _SHORT_PIECE], self.model, self._seen)
            with workdir.worker.waiting(_SECONDS_FOR_A_PIECE):
                answer = piece and self._try(piece, build=True)
            if answer and answer.hung:
                middle, key = own[len(own) // 2], next(reversed(self.findings))
                source, module = source_line(middle), module_of(middle)
                self.findings[key] = replace(self.findings[key], source=source, module=module)
                return

    def _try(self, part: ir.Model, *, build: bool, profile: Profile | None = None) -> Answer | None:
        """None if the part makes no fair question, as when it is given sizes without values."""
        with suppress(LabkitError), TemporaryDirectory(dir=self.problem.workdir.folder) as folder:
            return self.ask(part, profile or self.problem.profile, Path(folder) if build else None)
        return None

    def _note_refusals(self, refusals: list[Failure], graph: ir.Model) -> bool:
        """Returns whether that named any new node."""
        before = len(self._refused)
        named = [refusal for refusal in refusals if refusal.node in self._nodes]
        for refusal in named or [self._locate(refusals[0], graph)]:
            if refusal.node not in self._refused:
                self._note(refusal)
        kinds = {(self._nodes[r.node].op_type, r.stage, _gist(r)) for r in named}
        for refusal in self._alike(kinds):
            self._note(refusal)
        return len(self._refused) > before

    def _note(self, refusal: Failure) -> None:
        node = self._nodes.get(refusal.node)
        said = _OUR_BEGINNING.sub("", _NVIDIAS_SOURCE.sub("", refusal.message))
        refusal = replace(refusal, message=said)
        known = findings_of("refusal", node, node) if node and refusal.stage != "crash" else []
        if node and not known and DATA_SIZED in node.metadata_props:
            known = findings_of("data-sized", node, node)
        self.refusals.append(refusal)
        self._refused |= {node.name or ""} if node else set()
        # A list is one fault, which is told at the node that begins it.
        lists = (v for v in (node.inputs if node else ()) if v and is_sequence(v))
        if not any((maker := v.producer()) and maker.name in self._refused for v in lists):
            for found in known or findings_of("failure", refusal, node):
                self.findings[found.code, found.node] = replace(found, detail=said)

    def _note_misreading(self, wrong: Misreading) -> None:
        for found in findings_of("misreading", wrong, self._nodes.get(wrong.node)):
            self.findings.setdefault((found.code, wrong.node or wrong.setting), found)

    def _locate(self, refusal: Failure, graph: ir.Model) -> Failure:
        """TensorRT named no node. It is a known trap whose rewrite builds, or else is bisected."""
        rewriter = Rewriter(graph)
        rewriter.repair_refused([refusal])
        cured = [rewrite.nodes[0] for rewrite in rewriter.rewrites if rewrite.means in RULES]
        after = self._try(rewriter.graph, build=True) if len(cured) == 1 else None
        if after and not after.refusals:
            return replace(refusal, node=cured[0])

        def builds(_: int, part: ir.Model) -> bool | None:
            answer = self._try(part, build=refusal.stage != "parser")
            if answer is None or any(r.stage != refusal.stage for r in answer.refusals):
                return None
            return not answer.refusals

        boundary = first_wrong(graph, False, builds)
        name = boundary.node.name if boundary.node else None
        if boundary.doubt:
            self.gaps.append(f"Whether the fault is at {name!r} or just before.{boundary.doubt}")
        return replace(refusal, node=name)

    def _alike(self, kinds: Collection[tuple[str, str, str]]) -> Iterator[Failure]:
        """Try alone each node that may fail alike, to spare a round for every one of them.

        Out of its context a node can fail for other reasons, so only a known one counts.
        """
        by_parser = {op_type for op_type, stage, _ in kinds if stage == "parser"}
        for node in nodes_inside(self._pinned):
            trap = None if node.name in self._refused else explain("refusal", node)
            if node.name in self._refused or not (trap or node.op_type in by_parser):
                continue
            if (part := apart([node], self.model, self._seen)) is None:
                continue
            part.graph[0].name = _ALONE
            if (key := _signature(part.graph[0])) not in self._alone:
                answer = self._try(part, build=trap is not None)
                first = answer.refusals[:1] if answer else []
                # A parser that names no node has taken it, and objects to the outputs of the cut.
                self._alone[key] = [r for r in first if r.node or r.stage != "parser"]
            for refusal in self._alone[key]:
                if trap or (node.op_type, refusal.stage, _gist(refusal)) in kinds:
                    message = refusal.message.replace(_ALONE, node.name or "")
                    yield Failure(refusal.stage, node.name, message)

    def _try_other_sizes(self) -> None:
        """An If on a size folds away at one shape. Unless the user chose that, try a range too."""
        branches = (node for node in nodes_inside(self.model) if node.op_type == "If")
        suspects = {node.name for node in branches if explain("refusal", node)} - self._refused
        if not suspects or self.problem.asked.keys() >= self.problem.profile.keys():
            return
        ranges = dict(self.problem.profile)
        for value in self.model.graph.inputs:
            if value.name in ranges.keys() - self.problem.asked.keys() and value.shape is not None:
                axes = list(zip(ranges[value.name][1], value.shape, strict=True))
                low = tuple(size if isinstance(axis, int) else 1 for size, axis in axes)
                high = tuple(size if isinstance(axis, int) else size + 1 for size, axis in axes)
                ranges[value.name] = low, ranges[value.name][1], high
        answer = self._try(self.model, build=True, profile=ranges)
        for refusal in answer.refusals if answer else ():
            if refusal.node in suspects:
                self._note(refusal)


def _gist(refusal: Failure) -> str:
    """The message without the node's name and sizes."""
    return re.sub(r"\d+", "", refusal.message.replace(refusal.node or "", ""))


def _signature(node: ir.Node) -> str:
    """Alike for lone nodes that differ only in their large weights."""
    inputs = [v and (v.dtype, str(v.shape), v.const_value is None) for v in node.inputs]
    weights = [v.const_value for v in node.inputs if v and v.const_value is not None]
    small = [tensor.numpy().tolist() for tensor in weights if tensor.size < 9]
    attributes = list(node.attributes.values())
    return repr((node.op_identifier(), attributes, inputs, small, len(node.outputs)))
