"""Stage 7: putting what the stages found together into one result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from labkit.check import facts
from labkit.check.gpu import GpuRun
from labkit.check.output import EXPORTED, QUANTIZED, REPAIRED
from labkit.check.repair import Candidate
from labkit.check.reproduce import Recipe
from labkit.check.target.stage import TargetRun
from labkit.errors import listed
from labkit.graph.analysis import narrow_floats, subgraphs
from labkit.graph.marks import OUTSIDE, marked, nodes_inside
from labkit.graph.precision.arithmetic import share_of
from labkit.graph.precision.convert import fp32_nodes
from labkit.machine.board import Board
from labkit.measure.parity import Comparison
from labkit.records.check import CheckResult, Finding
from labkit.records.stored import Row
from labkit.rules.registry import RULES
from labkit.shapes import spell_shape

_GENERATED = (
    "Real inputs. These were generated, which proves less: real data may overflow, or take "
    "another branch, where they did not. Pass --inputs."
)


def conclude(
    candidate: Candidate, on_gpu: GpuRun | None, met: TargetRun | None, board: Board, folder: Path
) -> tuple[CheckResult, dict[str, ir.Model], Recipe | None]:
    """The result, the graphs to write beside it by file name, and how to build any engine."""
    tested, precision = candidate.tested, candidate.in_16_bits.precision
    asked = met.quantization.precision if met and met.quantization else precision
    quantized = met is not None and met.quantized_share is not None
    result = CheckResult(tested.label, asked, folder, environment=board.as_dict())
    result.inputs, result.notes = tested.describe_inputs(), list(tested.notes)
    comparisons: dict[str, Comparison] = {}
    for stage in filter(None, (candidate.as_written, candidate.in_16_bits, candidate, on_gpu, met)):
        result.findings += stage.findings
        result.notes += stage.notes
        result.timings += stage.timings
        result.not_checked += stage.gaps
        comparisons |= stage.comparisons
    result.findings = _told_once(result.findings)
    result.not_checked += _other_gaps(candidate, on_gpu, board, quantized)
    result.comparisons = comparison_rows(comparisons)
    obstacle = on_gpu.obstacle if on_gpu else candidate.obstacle
    if met:
        obstacle = met.obstacle or obstacle
        _add_metrics(result, met)
    _add_facts(result, candidate, precision)
    if candidate.built and not obstacle:
        _add_outside(result, candidate, on_gpu)
    ran, whole_range = (
        bool(on_gpu and on_gpu.comparisons),
        candidate.as_written.original.whole_range,
    )
    builds = not quantized or bool(candidate.built and candidate.built.folder)
    result.settle(obstacle, ran=ran, whole_range=whole_range, builds=builds)

    graphs = {EXPORTED: tested.as_read} if tested.torch is not None else {}
    if (obstacle and result.findings) or candidate.built is None:
        return result, graphs, None
    graph, profile, keep = candidate.built.model, candidate.built.profile, candidate.keep
    graphs |= {QUANTIZED: graph} if quantized else {}
    if result.findings:
        result.findings = [replace(found, repaired=True) for found in result.findings]
        result.changes = list(candidate.repairs)
        if keep or result.fp32_share != 1:
            kept = [f"Kept in fp32: {listed(result.kept_fp32)}."] * bool(result.kept_fp32)
            result.changes += kept + [f"The rest is in {result.applied}."] * bool(
                narrow_floats(graph)
            )
        if result.outside:
            return result, graphs, Recipe(None)
        return result, graphs | {REPAIRED: graph}, Recipe(folder / REPAIRED, "fp32", (), profile)
    if tested.noise:
        return result, graphs, Recipe(None)
    if quantized:
        return result, graphs, Recipe(folder / QUANTIZED, "fp32", (), profile)
    if precision not in result.applied:
        precision, keep = "fp32", set()
    if keep:
        result.notes.append(
            f"{len(keep)} node(s) hold a value past fp16's range where it does no harm on "
            "these inputs. keep_fp32 names them."
        )
    source = folder / EXPORTED if graphs else tested.files[0]
    return result, graphs, Recipe(source, precision, keep, profile)


def _told_once(findings: list[Finding]) -> list[Finding]:
    told = []
    for found in findings:
        alike = [f for f in findings if f.code == found.code] if RULES[found.code].once else [found]
        if found is alike[0]:
            more = f" The graph has {len(alike)} of them." * (len(alike) > 1)
            told.append(replace(found, message=found.message + more))
    return told


def _add_metrics(result: CheckResult, met: TargetRun) -> None:
    result.metrics, result.layers = met.metrics, met.layers
    result.quantized_share, result.speedup_over_fp16 = met.quantized_share, met.gain
    if met.quantization and met.target.calibrated == met.target.judged:
        result.not_checked.append(
            "Any input but the one that it was calibrated on, which flatters the metric. Give "
            "--inputs several samples, and about a hundred if you can."
        )


def _add_facts(result: CheckResult, candidate: Candidate, asked: str) -> None:
    """Of the graph that was built, or else of the one that would have been."""
    model, analysis = candidate.tested.model, candidate.analysis
    graph, result.applied = candidate.shipped, candidate.applied
    if asked != "fp32" and asked not in result.applied:
        reason = (
            f"is already in {result.applied}" if narrow_floats(model) else "has to stay in fp32"
        )
        result.notes.append(f"{asked} was not applied: all of this graph {reason}.")
    if asked != "fp32" or candidate.keep:
        result.kept_fp32 = fp32_nodes(graph)
    seen = analysis.samples[0].reference.seen if analysis.samples else {}
    result.fp32_share = facts.fp32_share(analysis.tested.model, graph, seen)
    if largest := facts.largest_in_fp16(analysis.tested.model, graph, analysis.seen):
        result.fp16_peak = largest[0]
        result.notes.append(facts.headroom_note(*largest))
    if inquiry := candidate.built or candidate.as_written.inquiry:
        result.tensorrt_warnings = inquiry.warnings
        result.notes += facts.plain_warnings(inquiry.warnings)


def _add_outside(result: CheckResult, candidate: Candidate, on_gpu: GpuRun | None) -> None:
    if outside := marked(candidate.repaired.graph, OUTSIDE):
        causes = {found.node for found in result.findings}
        result.outside = sorted(outside, key=lambda name: name not in causes)
        seen = candidate.analysis.samples[0].reference.seen
        inside = {node.name or "" for node in nodes_inside(candidate.repaired)}
        result.outside_share = (
            max(0, 1 - share_of(candidate.repaired, inside, seen)) if inside else 1
        )
        result.outside_ms = on_gpu.outside_ms if on_gpu else None


def comparison_rows(comparisons: Mapping[str, Comparison]) -> list[Row]:
    return [
        {
            "name": name,
            "output": output,
            "nrmse": found.nrmse,
            "max_error": found.max_error,
            "tolerance": comparison.tolerance.nrmse,
            "problem": found.problem,
        }
        for name, comparison in comparisons.items()
        for output, found in comparison.outputs.items()
        if found.problem or found.low is not None  # An empty output has not been compared.
    ]


def _other_gaps(
    candidate: Candidate, on_gpu: GpuRun | None, board: Board, quantized: bool
) -> list[str]:
    tested, gaps = candidate.tested, []
    if candidate.built and candidate.built.unbuilt:
        gaps.append(f"A build of the whole graph: {candidate.built.unbuilt}.")
    if on_gpu is None and (board.lacks("gpu") or not quantized):
        reason = board.lacks("gpu") or "there is no engine to run until the findings are repaired"
        gaps.append(f"The engine's numbers and its speed: {reason}.")
    if tested.no_reference:
        gaps.append(f"Any output, and the activations' range: {tested.no_reference}.")
    if tested.generated:
        gaps.append(_GENERATED)
    inquiry = candidate.built or candidate.as_written.inquiry
    for name, three in (tested.profile | (inquiry.profile if inquiry else {})).items():
        if name not in tested.asked | tested.asked_values:
            only = spell_shape(three[1])
            what = "sizes" if name in tested.profile else "values"
            why = "is dynamic" if name in tested.profile else "holds sizes"
            gaps.append(
                f"Other {what} of {name!r}: it {why}, and was tried and built at {only} only. "
                f"Pass a range: --shapes {name}:MIN/{only}/MAX."
            )
    if any(map(subgraphs, tested.model.graph)):
        gaps.append("The results of any branch or loop that these inputs do not enter.")
    return gaps
