"""Writing a bundle: the graph, its engines, its recipe and the tests that prove them."""

import json
import math
import shlex
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePath

import onnx_ir as ir

from labkit.base.files import replacing
from labkit.base.machine.board import Board
from labkit.base.records.bundle import (
    ENCODER,
    ENGINE,
    FIRST_STATE,
    GRAPH,
    KERNELS,
    MANIFEST,
    STATE,
    Manifest,
    home_of,
    parts_in,
    read_manifest,
    write_arrays,
    write_manifest,
    write_test,
)
from labkit.base.records.check import CheckResult, final_metrics
from labkit.base.records.engine import read_record
from labkit.base.records.stored import Row
from labkit.check.problem.definition import Problem
from labkit.check.problem.scoring import Target
from labkit.check.problem.sizes import axes_of
from labkit.check.search.history import History, Prepared
from labkit.check.search.refusals import Inquiry
from labkit.check.search.stages import Stages
from labkit.check.ship.notes import alarm
from labkit.check.ship.self_tests import MOST_BYTES, clear_masks, self_tests
from labkit.engine.store import write_engine
from labkit.engine.trtexec.command import trtexec_command
from labkit.errors import LabkitError
from labkit.graph.analysis import NO_TF32, OUTSIDE, fed_inputs, marked, without_provenance
from labkit.graph.model_file import save_whole

SCRIPT = "run.py"
_MOST_SAMPLES = 32


def write_bundle(
    folder: Path,
    stages: Stages,
    built: Inquiry,
    result: CheckResult,
    *,
    keep_samples: bool,
    encoder: Path | None,
) -> None:
    problem, history = stages.problem, stages.final
    manifest = write_engines(folder, stages, history, built, real=keep_samples or problem.generated)
    metrics, samples = final_metrics(result.metrics), []
    if keep_samples and problem.target:
        samples = _write_samples(folder, problem.target)
    elif not keep_samples:
        metrics = [row | {"worst_sample": None} for row in metrics]
    alarms = [alarm(bound, result.applied) for bound in history.recipe.bounds]
    manifest = replace(manifest, precision=result.applied, alarms=alarms)
    if problem.decoder:
        manifest = replace(manifest, decoder=asdict(problem.decoder.spec))
    if encoder:
        shutil.copytree(encoder, folder / ENCODER)
        manifest = replace(manifest, encoder=read_manifest(encoder).checksum)
    write_manifest(folder, replace(manifest, metrics=metrics, samples=samples))
    with suppress(OSError):  # There are none, or no cache: then the first load compiles them.
        checksum = json.loads((folder / MANIFEST).read_bytes())["checksum"]
        kernels = (problem.workdir.folder / KERNELS).read_bytes()
        with replacing(home_of(checksum, manifest.tensorrt, manifest.gpu) / KERNELS) as file:
            file.write_bytes(kernels)


def write_engines(
    folder: Path, stages: Stages, history: History, built: Inquiry, *, real: bool
) -> Manifest:
    """All that a rebuild on another board writes too. `real` is whether tests hold the inputs."""
    problem, board = stages.problem, stages.board
    folder.mkdir()
    save_whole(without_provenance(built.model), folder / GRAPH)
    parts = [_copy(part, folder / part.name) for part in parts_in(built.folder)]
    records = filter(None, (read_record(folder / part) for part in parts))
    prepared = history.last(Prepared) or Prepared([])
    names, tolerances, unmasked = [], [], set[str]()
    for number, test in enumerate(self_tests(stages, history, real=real)):
        names.append(f"test{number}.npz")
        tolerances.append(test.tolerance)
        if not real:  # A stand-in has a clear mask only if it was wrong with one that hides.
            unmasked.update(clear_masks(test.feeds))
        write_test(folder / names[-1], test.feeds, test.outputs, test.between)
    if problem.stream:
        first = problem.stream.first
        write_arrays(folder / FIRST_STATE, {n: a for n, a in first.items() if n.startswith(STATE)})
    if parts == [ENGINE]:
        shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / SCRIPT)
    outputs = list(stages.bench.samples[0].reference.outputs)
    limits = {name: max(each.of(name) for each in tolerances) for name in outputs}
    tolerance = max(tolerances, key=lambda each: each.nrmse).with_limits(limits)
    ranges = {name: (array.shape,) * 3 for name, array in problem.feeds.items()} | problem.profile
    return Manifest(
        model=PurePath(problem.label).name,
        precision=history.recipe.precision,
        tolerance=tolerance.nrmse,
        output_tolerances=dict(tolerance.outputs),
        tensorrt=f"{board.tensorrt.flavour} {board.tensorrt.version}",
        gpu=board.gpu.label if board.gpu and history.engine() else None,
        inputs={name: list(map(list, three)) for name, three in ranges.items()},
        values={
            n: list(map(list, x)) for n, x in built.profile.items() if n not in problem.profile
        },
        outputs=outputs,
        tensors=_tensors(built.model.graph),
        noise=problem.noise,
        call=_call(problem, outputs) | ({"unmasked": sorted(unmasked)} if unmasked else {}),
        parts=parts,
        static=[_copy(prepared.plan, folder / "static0.plan")] if prepared.plan else [],
        padding=[asdict(axis) for axis in prepared.axes if unmasked.isdisjoint(axis.fills)],
        prepared=[{name: list(shape) for name, shape in each.items()} for each in prepared.shapes],
        outside=marked(built.model.graph, OUTSIDE),
        plugins=sorted({plugin for record in records for plugin in record.plugins}),
        tests=names,
        trtexec=_trtexec(folder, built, board) if parts == [ENGINE] else None,
        recipe=history.recipe.as_dict(),
    )


def _write_samples(folder: Path, target: Target) -> list[str]:
    """A few of those that were judged, on which a load measures the task's metric again."""
    names, room = list[str](), MOST_BYTES
    if all(gate.metric == "nrmse" or gate.function for gate in target.gates):
        return names
    for index in target.judged[:: math.ceil(len(target.judged) / _MOST_SAMPLES)]:
        feeds, expected = target.feeds(index), target.data.read(index, "expected")
        room -= sum(array.nbytes for array in (*feeds.values(), *expected.values()))
        if room >= 0:
            names.append(f"sample{len(names)}.npz")
            write_test(folder / names[-1], feeds, expected, {})
    return names


def _copy(part: Path, to: Path) -> str:
    if record := read_record(part):  # Its warnings name NVIDIA's source files.
        write_engine(to, part.read_bytes(), replace(record, warnings=[]))
    else:
        for file in part.parent.glob(f"{part.name}*"):
            shutil.copyfile(file, to.with_name(file.name))
    return to.name


def _tensors(graph: ir.Graph) -> dict[str, Row]:
    """The type and the axes of each input and output, for a client in another language."""
    values = [*fed_inputs(graph), *graph.outputs]
    axes = axes_of(values)
    return {
        name: {
            "dtype": value.dtype.numpy().name,
            "shape": axes[name] if value.shape is not None else None,
        }
        for value in values
        if value.dtype and (name := value.name)
    }


def _call(problem: Problem, outputs: list[str]) -> Row:
    """An ONNX file takes its inputs in order or by name, and gives a tensor or several by name."""
    if problem.torch is not None:
        return problem.torch.call(outputs)
    inputs = [name for name in problem.feeds if name not in problem.noise]
    items = [{"tensor": name} for name in outputs]
    several = {"kind": "record", "class": "", "keys": outputs, "items": items}
    return {
        "positions": inputs,
        "arguments": {name: {"tensor": name} for name in inputs},
        "returns": several if items[1:] else items[0],
    }


def _trtexec(folder: Path, built: Inquiry, board: Board) -> str | None:
    """To run in the bundle. None where the tool has no flags for this graph."""
    try:
        command = trtexec_command(
            folder / GRAPH,
            profiles=[built.profile] if built.profile else [],
            guard=False,
            tf32=not marked(built.model.graph, NO_TF32),
            cuda_graph=True,
            release=(board.tensorrt.flavour or "", board.tensorrt.version or ""),
        )
    except LabkitError:
        return None
    return shlex.join([command[0], f"--onnx={GRAPH}", *command[2:]])
