"""Stage 6: putting what the stages found together into one result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from labkit.check.gpu import GpuRun
from labkit.check.output import EXPORTED, REPAIRED, usage
from labkit.check.repair import Candidate
from labkit.graph.analysis import narrow_floats, subgraphs
from labkit.graph.precision.convert import fp32_nodes
from labkit.machine.board import Board
from labkit.measure.parity import Comparison
from labkit.records.check import CheckResult
from labkit.records.stored import Row

_GENERATED = (
    "Real inputs. These were generated, which proves less: real data may overflow, or take "
    "another branch, where they did not. Pass --inputs."
)


def conclude(
    candidate: Candidate, on_gpu: GpuRun | None, board: Board, folder: Path
) -> tuple[CheckResult, dict[str, ir.Model]]:
    """The result, and the graphs to write beside it, by file name."""
    tested, precision = candidate.tested, candidate.in_16_bits.precision
    result = CheckResult(tested.label, precision, folder, environment=board.as_dict())
    result.inputs, result.notes = tested.describe_inputs(), list(tested.notes)
    comparisons: dict[str, Comparison] = {}
    for stage in filter(None, (candidate.as_written, candidate.in_16_bits, candidate, on_gpu)):
        result.findings += stage.findings
        result.notes += stage.notes
        result.timings += stage.timings
        result.not_checked += stage.gaps
        comparisons |= stage.comparisons
    result.not_checked += _other_gaps(candidate, on_gpu, board)
    obstacle = candidate.obstacle
    if on_gpu and on_gpu.findings:
        obstacle = "the fault shows only in the engine, on the GPU"
    result.comparisons = comparison_rows(comparisons)
    result.settle(obstacle, ran=bool(on_gpu and on_gpu.comparisons))

    graphs = {EXPORTED: tested.model} if tested.torch is not None else {}
    result.kept_fp32 = sorted(candidate.in_16_bits.keep)
    if (obstacle and result.findings) or candidate.built is None:
        return result, graphs
    graph, profile, keep = candidate.built.model, candidate.built.profile, candidate.keep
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
        result.usage = usage(folder / REPAIRED, folder, "fp32", (), profile)
    else:
        if keep:
            result.notes.append(
                f"{len(keep)} node(s) hold a value past fp16's range where it does no harm on "
                "these inputs. keep_fp32 names them."
            )
        source = folder / EXPORTED if graphs else tested.files[0]
        result.usage = usage(source, folder, precision, keep, profile)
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


def _other_gaps(candidate: Candidate, on_gpu: GpuRun | None, board: Board) -> list[str]:
    tested, gaps = candidate.tested, []
    if candidate.built and candidate.built.unbuilt:
        gaps.append(f"A build of the whole graph: {candidate.built.unbuilt}.")
    if on_gpu is None:
        reason = board.lacks("gpu") or "there is no engine to run until the findings are repaired"
        gaps.append(f"The engine's numbers and its speed: {reason}.")
    if tested.no_reference:
        gaps.append(f"Any output, and the activations' range: {tested.no_reference}.")
    if tested.generated:
        gaps.append(_GENERATED)
    if tested.profile.keys() - tested.asked.keys():
        gaps.append("Other sizes of the dynamic inputs. Pass a range: --shapes NAME:MIN/OPT/MAX.")
    if any(map(subgraphs, tested.model.graph)):
        gaps.append("The results of any branch or loop that these inputs do not enter.")
    return gaps
