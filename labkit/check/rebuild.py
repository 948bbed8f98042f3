"""A bundle on another board: the check's later stages again, against the bundle's own tests."""

import shutil
from dataclasses import replace
from pathlib import Path

from labkit.check.as_written import AsWritten
from labkit.check.bundle import write_bundle
from labkit.check.gpu import GpuRun
from labkit.check.lowering import tolerance_of
from labkit.check.opening import open_model
from labkit.check.original import Original
from labkit.check.precision import PrecisionCheck
from labkit.check.reference import Reference, Sample
from labkit.check.repair import Candidate
from labkit.check.workdir import Workdir
from labkit.errors import EngineRefusedError
from labkit.graph.marks import OUTSIDE, mark
from labkit.isolate import Worker
from labkit.machine.board import describe_board_in
from labkit.numerics import Tolerance
from labkit.records.bundle import GRAPH, Manifest, read_test


def rebuild(bundle: Path, manifest: Manifest, destination: Path, gpu_uuid: object) -> None:
    """Write a bundle that is verified on this GPU, with whatever repairs that takes."""
    tests = [read_test(bundle / name) for name in manifest.tests]
    ranges = {name: three for name, three in manifest.inputs.items() if three[0] != three[2]}
    workdir = Workdir(Worker({"CUDA_VISIBLE_DEVICES": f"GPU-{gpu_uuid}"}))
    try:
        tested = open_model(bundle / GRAPH, tests[0][0], ranges | manifest.values, workdir)
        mark(tested.model, OUTSIDE, manifest.outside)
        tested.label, tested.corners = manifest.model, [feeds for feeds, _, _ in tests]
        samples = [
            Sample(feeds, replace(Reference.of(tested.model, feeds, workdir), outputs=outputs))
            for feeds, outputs, _ in tests
        ]
        board = describe_board_in(workdir.worker)
        as_written = AsWritten(tested, Original(tested, samples)).run(None, on_gpu=True)
        own = Tolerance(manifest.tolerance, "The bundle's.")
        limit = own if own.nrmse > tolerance_of(tested.model).nrmse else None
        rounding = PrecisionCheck(tested, "fp32", samples, tolerance=limit)
        candidate = Candidate(tested, as_written, rounding)
        obstacle, on_gpu = candidate.run(for_gpu=True).obstacle or board.lacks("gpu"), None
        if not obstacle:
            on_gpu = GpuRun(candidate, manifest.model, tolerance=limit, timed=False).run()
            obstacle = on_gpu.findings[0].message if on_gpu.obstacle else None
        if obstacle:
            raise EngineRefusedError(
                f"refusing {bundle}: no right engine could be built on this board. {obstacle} "
                "Run labkit check on the original model here."
            )
        # The manifest is written last, so a rebuild that is cut short is never loaded.
        shutil.rmtree(destination, ignore_errors=True)
        write_bundle(destination, candidate, on_gpu, board, like=(bundle, manifest))
    finally:
        workdir.close()
