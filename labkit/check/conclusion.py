"""Putting what the steps found together into one result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from labkit.board import Board
from labkit.check.gpu_trial import GpuTrial
from labkit.check.output import EXPORTED, REPAIRED, usage
from labkit.check.reading import Reading
from labkit.check.repairs import Candidate
from labkit.check.result import CheckResult, Row
from labkit.graph.analysis import narrow_floats, subgraphs
from labkit.graph.half import fp32_nodes
from labkit.measure.parity import Comparison

_GENERATED = (
    "Real inputs. These were generated, which proves less: real data may overflow, or take "
    "another branch, where they did not. Pass --inputs."
)


def conclude(
    reading: Reading, candidate: Candidate, trial: GpuTrial | None, board: Board, folder: Path
) -> tuple[CheckResult, dict[str, ir.Model]]:
    """The result, and the graphs to write beside it, by file name."""
    subject, halving = candidate.subject, candidate.halving
    result = CheckResult(subject.label, halving.precision, folder, environment=board.as_dict())
    result.findings = [*reading.findings, *halving.findings, *candidate.findings]
    result.inputs, result.notes = subject.describe_inputs(), list(subject.notes)
    result.not_checked = _gaps(reading, candidate, trial, board)
    comparisons, obstacle = dict(candidate.comparisons), candidate.obstacle
    if trial is not None:
        result.findings += trial.findings
        result.notes += trial.notes
        result.timings, comparisons = trial.timings, comparisons | trial.comparisons
        obstacle = "the fault shows only in the engine, on the GPU" if trial.findings else None
    result.comparisons = comparison_rows(comparisons)
    result.settle(obstacle, ran=bool(trial and trial.comparisons))

    graphs = {EXPORTED: subject.model} if subject.torch is not None else {}
    graph, built = candidate.graph, candidate.built
    result.kept_fp32 = sorted(halving.keep)
    if (obstacle and result.findings) or graph is None or built is None:
        return result, graphs
    precision, keep = halving.precision, candidate.keep
    if precision != "fp32" or keep:
        result.kept_fp32 = fp32_nodes(graph)
    if precision != "fp32" and not narrow_floats(graph):
        result.notes.append(
            f"No node of this graph can run in {precision}, so it is built in fp32."
        )
        precision, keep = "fp32", set()
    if result.findings:
        result.findings = [replace(found, repaired=True) for found in result.findings]
        graphs[REPAIRED] = graph
        result.usage = usage(folder / REPAIRED, folder, "fp32", (), built.profile)
    else:
        if keep:
            result.notes.append(
                f"{len(keep)} node(s) hold a value past fp16's range where it does no harm on "
                "these inputs. keep_fp32 names them."
            )
        source = folder / EXPORTED if graphs else subject.files[0]
        result.usage = usage(source, folder, precision, keep, built.profile)
    return result, graphs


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
    ]


def _gaps(
    reading: Reading, candidate: Candidate, trial: GpuTrial | None, board: Board
) -> list[str]:
    subject = candidate.subject
    gaps = [*reading.gaps, *candidate.halving.gaps, *(trial.gaps if trial else ())]
    if candidate.built and candidate.built.unbuilt:
        gaps.append(f"A build of the whole graph: {candidate.built.unbuilt}.")
    if trial is None:
        reason = board.lacks("gpu") or "there is no engine to run until the findings are mended"
        gaps.append(f"The engine's numbers and its speed: {reason}.")
    if subject.no_reference:
        gaps.append(f"Any output, and the activations' range: {subject.no_reference}.")
    if subject.generated:
        gaps.append(_GENERATED)
    if subject.profile.keys() - subject.asked.keys():
        gaps.append("Other sizes of the dynamic inputs. Pass a range: --shapes NAME:MIN/OPT/MAX.")
    if any(map(subgraphs, subject.model.graph)):
        gaps.append("The results of any branch or loop that these inputs do not enter.")
    return gaps
