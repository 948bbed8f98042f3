"""A bundle on another board: the search again, from its graph and against its own tests."""

import shutil
from dataclasses import replace
from pathlib import Path

from labkit.base.advice import errors_for_the_caller
from labkit.base.comparing import TOLERANCES
from labkit.base.records.bundle import GRAPH, Manifest, read_state, read_test, write_manifest
from labkit.base.records.check import TIME_BUDGET
from labkit.base.worker import Worker
from labkit.check.problem.opening import open_model
from labkit.check.problem.original import Original
from labkit.check.problem.reference import Reference, Sample
from labkit.check.problem.stream import Stream, varied
from labkit.check.problem.workdir import Workdir
from labkit.check.search.bench import Bench
from labkit.check.search.history import History
from labkit.check.search.preparing import with_prepared_shapes
from labkit.check.search.stages import Stages
from labkit.check.ship.bundle import write_engines
from labkit.check.ship.told import findings_in
from labkit.check.ship.verdict import obstacle_in
from labkit.errors import EngineRefusedError
from labkit.graph.recipe import Recipe

_THE_MODELS = (
    "model",
    "precision",
    "noise",
    "call",
    "metrics",
    "samples",
    "alarms",
    "recipe",
    "decoder",
    "encoder",
)


@errors_for_the_caller()
def rebuild(bundle: Path, manifest: Manifest, destination: Path, gpu_uuid: object) -> None:
    """Write a bundle that is verified on this GPU, with whatever repairs that takes."""
    workdir = Workdir(Worker({"CUDA_VISIBLE_DEVICES": f"GPU-{gpu_uuid}"}))
    try:
        stages = _stages(bundle, manifest, workdir)
        history = stages.search(History(stages.start), stages.builder)
        obstacle = stages.board.lacks("gpu") or obstacle_in(stages, history)
        if stages.gpu and not obstacle:
            history = stages.search(history, stages.gpu, on_engine=True)
            if history.stuck is not None:
                obstacle = findings_in(history, stages.bench, manifest.precision)[0].message
        built = None if obstacle else stages.builder(history.recipe).inquiry
        if built is None:
            raise EngineRefusedError(
                f"refusing {bundle}: no right engine could be built on this board. {obstacle} "
                "Run labkit check on the original model here."
            )
        shapes = [{name: tuple(x) for name, x in each.items()} for each in manifest.prepared]
        problem, axes = replace(stages.problem, prepared=shapes), manifest.free_axes
        history = with_prepared_shapes(problem, axes, stages.gpu, history)
        # The manifest is written last, so a rebuild that is cut short is never loaded.
        shutil.rmtree(destination, ignore_errors=True)
        rebuilt = write_engines(destination, stages, history, built, real=True)
        for name in manifest.samples:
            shutil.copyfile(bundle / name, destination / name)
        kept = {key: getattr(manifest, key) for key in _THE_MODELS}
        write_manifest(destination, replace(rebuilt, **kept))
    finally:
        workdir.close()


def _stages(bundle: Path, manifest: Manifest, workdir: Workdir) -> Stages:
    tests = [read_test(bundle / name) for name in manifest.tests]
    ranges = {name: three for name, three in manifest.inputs.items() if three[0] != three[2]}
    problem = open_model(bundle / GRAPH, tests[0][0], ranges | manifest.values, workdir)
    samples = [
        Sample(feeds, replace(Reference.of(problem.model, feeds, workdir), outputs=outputs))
        for feeds, outputs, _ in tests
    ]
    # An fp32 graph is given its own tolerance, which this board's TF32 kernels may then raise.
    tolerance = manifest.limits if manifest.tolerance > TOLERANCES["tf32"].nrmse else None
    start = Recipe(outside=frozenset(manifest.outside), tolerance=tolerance)
    if links := manifest.call.get("state"):
        stream = Stream(links, read_state(bundle), varied(tests[0][0]), manifest.call["calls"])
        stream = stream.followed(problem.model, workdir, sized=bool(problem.data_sized))
        problem = replace(problem, stream=stream)
    problem = replace(problem, label=manifest.model, samples=samples)
    return Stages(Bench(problem, TIME_BUDGET), Original(problem), start)
