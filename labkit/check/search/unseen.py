"""Inputs that a search has not seen. The first recipe that passes may have been lucky."""

import numpy as np

from labkit.check.problem.reference import Judged, Reference, Sample
from labkit.check.problem.sizes import BETWEEN
from labkit.check.search.bench import Bench
from labkit.check.search.history import History

_NEAR_THE_LIMIT = 2 / 3


def close_call(history: History) -> Judged | None:
    """A sample on which the engine uses most of the nRMSE that some output may have."""
    compared = history.engine()
    for judged in compared.judged if compared else ():
        found = judged.comparison
        for name, each in found.outputs.items():
            if (each.nrmse or 0) > _NEAR_THE_LIMIT * found.tolerance.of(name):
                return judged
    return None


def unseen_sample(bench: Bench, seed: int) -> Sample:
    """The first inputs, moved along their longest axis and with every float a little smaller."""
    feeds, random = dict(bench.samples[0].feeds), np.random.default_rng(seed)
    for name, array in feeds.items():
        if len(np.unique(array.ravel()[:4096])) <= 8:  # A mask, or sizes.
            continue
        if array.ndim > 2 or array.dtype.kind != "f":
            axis = int(np.argmax(array.shape))
            array = np.roll(array, random.integers(1, array.shape[axis] + 1), axis)
        if array.dtype.kind == "f":
            array = (array * random.uniform(0.9, 1, array.shape)).astype(array.dtype)
        feeds[name] = array
    reference = Reference.of(bench.problem.model, feeds, bench.workdir)
    return Sample(feeds, reference, BETWEEN, "inputs that the search had not seen")
