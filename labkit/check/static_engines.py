"""Engines for the three shapes that a range names. One for a single shape can be twice as fast."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from labkit.check.parts import ask_whole
from labkit.check.reference import Sample
from labkit.check.repair import Candidate
from labkit.check.tracing import Tracer
from labkit.errors import LabkitError
from labkit.numerics import Tolerance
from labkit.records.bundle import ENGINE
from labkit.shapes import Profile

MOST_PLAN_BYTES = 128 << 20  # Each is another copy of the weights.
WORTHWHILE = 0.93
_TIME = "labkit.check.gpu_worker:replay_ms"


def faster_static_engines(
    candidate: Candidate, tracer: Tracer, tolerance: Tolerance, deadline: float
) -> Iterator[tuple[Sample, Path, float]]:
    """Each one that is right and faster, with its sample and its speed-up."""
    tested, built = candidate.tested, candidate.built
    assert built is not None and built.folder is not None
    plan, workdir = built.folder / ENGINE, tested.workdir
    ranged = any(low != high for low, _, high in tested.profile.values())
    holds_sizes = built.profile.keys() - tested.profile.keys()
    if not ranged or holds_sizes or not plan.exists() or plan.stat().st_size > MOST_PLAN_BYTES:
        return
    named = [{name: three[end] for name, three in tested.profile.items()} for end in (1, 0, 2)]
    samples = candidate.in_16_bits.samples
    for shapes in (each for index, each in enumerate(named) if each not in named[:index]):
        alike = (s for s in samples if all(s.feeds[n].shape == x for n, x in shapes.items()))
        if (sample := next(alike, None)) is None or time.monotonic() > deadline:
            continue
        folder, profile = workdir.new_folder(), Profile({n: (x, x, x) for n, x in shapes.items()})
        with suppress(LabkitError):
            if ask_whole(built.model, tested, profile, folder / ENGINE).refusals:
                continue
            if tracer.hold(folder, built.model, tested.model, sample, tolerance):
                own: float = workdir.worker.call(_TIME, folder, sample.feeds)
                usual: float = workdir.worker.call(_TIME, built.folder, sample.feeds)
                if own < WORTHWHILE * usual:
                    yield sample, folder / ENGINE, usual / own
