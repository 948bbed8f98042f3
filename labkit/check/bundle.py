"""Writing a bundle: all that another process or board needs to run the model and to prove it."""

import math
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from labkit.check.gpu import GpuRun
from labkit.check.lowering import tolerance_of
from labkit.check.reference import Sample
from labkit.check.repair import Candidate
from labkit.check.sizes import BETWEEN
from labkit.check.target.scoring import Target
from labkit.engine.store import write_engine
from labkit.errors import LabkitError
from labkit.graph.marks import OUTSIDE, marked, without_provenance
from labkit.graph.model_file import save_whole
from labkit.machine.board import Board
from labkit.records.bundle import ENGINE, GRAPH, Manifest, parts_in, write_manifest, write_test
from labkit.records.engine import read_record
from labkit.records.stored import Row
from labkit.trtexec.command import trtexec_command

SCRIPT = "run.py"
_MOST_TEST_BYTES = 64 << 20  # For each test besides the first, and for all samples.
_MOST_SAMPLES = 32


def write_bundle(
    folder: Path,
    candidate: Candidate,
    on_gpu: GpuRun | None,
    board: Board,
    metrics: Sequence[Row] = (),
    like: tuple[Path, Manifest] | None = None,
) -> None:
    """`like` is the bundle that this one was rebuilt from, which has its call and its samples."""
    tested, built, release = candidate.tested, candidate.built, board.as_dict()["tensorrt"]
    assert built is not None
    folder.mkdir()
    save_whole(without_provenance(built.model), folder / GRAPH)
    parts = [_copy(part, folder / part.name) for part in parts_in(built.folder)]
    static = on_gpu.static if on_gpu else []
    samples = _stored(candidate.in_16_bits.samples, [sample for sample, _ in static])
    tests = [f"test{number}.npz" for number in range(len(samples))]
    for name, sample in zip(tests, samples, strict=True):
        expected = on_gpu.expected(sample) if on_gpu else (sample.reference.outputs, {})
        write_test(folder / name, sample.feeds, *expected)
    if alone := parts == [ENGINE]:
        shutil.copyfile(Path(__file__).with_name("standalone.py"), folder / SCRIPT)
    limits = [found.tolerance.nrmse for found in (on_gpu.comparisons.values() if on_gpu else ())]
    analysis = candidate.in_16_bits
    ranges = {name: (array.shape,) * 3 for name, array in tested.feeds.items()} | tested.profile
    manifest = Manifest(
        model=PurePath(tested.label).name,
        precision=candidate.applied,
        tolerance=max(limits, default=(analysis.tolerance or tolerance_of(built.model)).nrmse),
        tensorrt="{flavour} {version}".format(**release),
        gpu=board.gpu.label if board.gpu and on_gpu else None,
        inputs={name: list(map(list, three)) for name, three in ranges.items()},
        values={n: list(map(list, x)) for n, x in built.profile.items() if n not in tested.profile},
        outputs=list(samples[0].reference.outputs),
        noise=tested.noise,
        call=_call(candidate, list(samples[0].reference.outputs)),
        parts=parts,
        static=[_copy(plan, folder / f"static{n}.plan") for n, (_, plan) in enumerate(static)],
        outside=marked(built.model.graph, OUTSIDE),
        tests=tests,
        trtexec=_trtexec(folder, candidate, release) if alone else None,
        metrics=list(metrics),
        samples=_write_samples(folder, tested.target) if tested.target else [],
    )
    if like:
        for name in like[1].samples:
            shutil.copyfile(like[0] / name, folder / name)
        kept = ("model", "precision", "noise", "call", "metrics", "samples")
        manifest = replace(manifest, **{key: getattr(like[1], key) for key in kept})
    write_manifest(folder, manifest)


def _write_samples(folder: Path, target: Target) -> list[str]:
    """A few of those that were judged, on which a load measures the task's metric again."""
    names, room = list[str](), _MOST_TEST_BYTES
    if all(gate.metric == "nrmse" or gate.function for gate in target.gates):
        return names
    for index in target.judged[:: math.ceil(len(target.judged) / _MOST_SAMPLES)]:
        feeds, expected = target.feeds(index), target.data.read(index, "expected")
        if (room := room - sum(a.nbytes for a in (*feeds.values(), *expected.values()))) >= 0:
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


def _stored(samples: Sequence[Sample], needed: Sequence[Sample]) -> list[Sample]:
    """The inputs, the ends of the range unless they are large, and those of static engines."""

    def size(sample: Sample) -> int:
        return sum(a.nbytes for a in (*sample.feeds.values(), *sample.reference.outputs.values()))

    return [
        sample
        for sample in samples
        if any(sample is each for each in (samples[0], *needed))
        or (sample.kind != BETWEEN and size(sample) <= _MOST_TEST_BYTES)
    ]


def _call(candidate: Candidate, outputs: list[str]) -> Row:
    """An ONNX file takes its inputs in order or by name, and gives a tensor or several by name."""
    tested = candidate.tested
    if tested.torch is not None:
        return tested.torch.call(outputs)
    inputs = [name for name in tested.feeds if name not in tested.noise]
    items = [{"tensor": name} for name in outputs]
    several = {"kind": "record", "class": "", "keys": outputs, "items": items}
    return {
        "positions": inputs,
        "arguments": {name: {"tensor": name} for name in inputs},
        "returns": several if items[1:] else items[0],
    }


def _trtexec(folder: Path, candidate: Candidate, release: Row) -> str | None:
    """To run in the bundle. None where the tool has no flags for this graph."""
    profile = candidate.built.profile if candidate.built else {}
    try:
        command = trtexec_command(
            folder / GRAPH,
            profiles=[profile] if profile else [],
            guard=False,
            cuda_graph=True,
            release=(release["flavour"], release["version"]),
        )
    except LabkitError:
        return None
    return shlex.join([command[0], f"--onnx={GRAPH}", *command[2:]])
