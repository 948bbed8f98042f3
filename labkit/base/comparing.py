"""Do the numbers match? The one comparer, and how far each precision is allowed to be off.

`deviation` is the one comparer, and passes no NaN or infinity: that is `labkit.compare`. Whatever
holds a model to its own outputs goes through `deviations`, where one that the reference has too,
in the same place, is right and counts as zero. Any other is a fault, at every tolerance.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.errors import MismatchError, UsageError

# One wild element among millions barely moves nRMSE, so the largest error has a limit as well:
# this many times the nRMSE tolerance, relative to the reference's largest magnitude.
PEAK_FACTOR = 10
# Scores barely move it beside pixel coordinates, so columns on a far smaller scale have an nRMSE
# of their own. It may be this many times the tolerance, but only so much above it.
COLUMN_FACTOR, COLUMN_SLACK = 5, 0.4
# They are at least this much smaller than all others, with such odds against its being chance.
_GAP, _ODDS = 4, 1e5
if TYPE_CHECKING:
    import pandas as pd

_FORMATS = {"max_error": ".3g", "nrmse": ".3g", "cosine": ".6f", "low": ".3g", "high": ".3g"}


@dataclass(frozen=True)
class Tolerance:
    """`outputs` are names with limits of their own. `nrmse` is the limit of everything else."""

    nrmse: float
    reason: str
    outputs: tuple[tuple[str, float], ...] = ()

    def of(self, output: str) -> float:
        return dict(self.outputs).get(output, self.nrmse)

    def with_limits(self, limits: Mapping[str, float], reason: str | None = None) -> "Tolerance":
        """Name every output: `nrmse` rises to the widest, as an inner tensor may lead to any."""
        limits = dict(self.outputs) | dict(limits)
        widest = max([self.nrmse, *limits.values()])
        own = sorted((name, limit) for name, limit in limits.items() if limit != widest)
        return Tolerance(widest, reason or self.reason, tuple(own))


TOLERANCES = {
    "fp32": Tolerance(
        5e-5,
        "fp32 rounds at 6e-8. This leaves room for long sums in another order, "
        "and none for a single TF32 product (3e-4).",
    ),
    "tf32": Tolerance(
        3e-3,
        "TF32 rounds the operands of products at 5e-4 but stores and sums in fp32. "
        "Independent errors of 3e-4 a layer reach this after about a hundred layers.",
    ),
    "fp16": Tolerance(
        1e-2,
        "fp16 rounds operands at 5e-4 like TF32, and also every stored activation "
        "and some sums, which costs about three times as much.",
    ),
    "bf16": Tolerance(8e-2, "bf16 has three mantissa bits fewer than fp16: eight times the error."),
    "int8": Tolerance(
        1e-1,
        "127 steps up to a peak of five standard deviations round an operand by 1%, and a product "
        "by 1.5%. Independent errors of that size reach this after about fifty layers.",
    ),
    "fp8": Tolerance(
        2.5e-1,
        "Three mantissa bits round an operand by 2.7%, and a product by 3.7%. "
        "Independent errors of that size reach this after about fifty layers.",
    ),
}


@dataclass(frozen=True)
class Deviation:
    """One output against its reference. A figure that has no meaning for them is None."""

    problem: str | None
    max_error: float | None = None
    nrmse: float | None = None
    cosine: float | None = None
    low: float | None = None
    high: float | None = None
    least_tolerance: float | None = None
    """The nRMSE, or more where one wild value or the small columns need more to pass."""


def tolerance_for(precision: str | Tolerance) -> Tolerance:
    if isinstance(precision, Tolerance):
        return precision
    if precision not in TOLERANCES:
        raise UsageError(f"no tolerance for {precision!r}. Choose from: {', '.join(TOLERANCES)}")
    return TOLERANCES[precision]


def noise_of(*spreads: float, at_least: float = 0.0) -> float:
    """The noise in a ratio or a difference of timings, from their independent spreads."""
    return max(at_least, math.hypot(*spreads))


def beyond_noise(ratio: float, noise: float, above: str, below: str) -> str:
    """The word for a ratio that is above or below 1 by more than the noise; else "same"."""
    if max(ratio, 1 / ratio) <= 1 + noise:
        return "same"
    return above if ratio > 1 else below


def to_numpy(value: Any) -> np.ndarray:
    """An array from a torch tensor on any device, or from anything that NumPy takes."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype).startswith(("torch.bfloat", "torch.float8")):  # NumPy has neither.
            value = value.float()
    return np.asarray(value)


def without_agreed_extremes(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zero in both wherever they have the same infinity or NaN, which a mask or a test may mean."""
    if got.shape != want.shape or want.dtype.kind != "f" or np.isfinite(want).all():
        return got, want
    extreme, agreed = ~np.isfinite(want), (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(extreme, np.where(agreed, 0, np.nan), got), np.where(extreme, 0, want)


def deviations(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | Tolerance
) -> dict[str, Deviation]:
    """Each output that `expected` has, at its own limit."""
    found = {}
    for name, reference in expected.items():
        got, want = without_agreed_extremes(to_numpy(actual[name]), to_numpy(reference))
        found[name] = deviation(got, want, limit_of(name, tolerance))
    return found


def limit_of(output: str, tolerance: float | Tolerance) -> float:
    return tolerance.of(output) if isinstance(tolerance, Tolerance) else tolerance


def faults(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | Tolerance
) -> list[str]:
    found = deviations(actual, expected, tolerance)
    return [f"{name}: {each.problem}" for name, each in found.items() if each.problem]


def _side_by_side(actual: Any, reference: Any) -> tuple[Any, Any, Any]:
    """The library to compute with, and both as its arrays. Floats on one GPU stay there."""
    pair = (actual, reference)
    on_gpu = all(getattr(x, "is_cuda", False) and x.is_floating_point() for x in pair)
    if on_gpu and actual.device == reference.device:
        return sys.modules["torch"], actual.detach(), reference.detach()
    return np, to_numpy(actual), to_numpy(reference)


def deviation(actual: Any, reference: Any, limit: float) -> Deviation:
    """Measure in fp64. Floats may differ by nRMSE `limit`; integers and booleans not at all."""
    xp, got, want = _side_by_side(actual, reference)
    if got.shape != want.shape:
        return Deviation(f"shape {tuple(got.shape)} where the reference has {tuple(want.shape)}")
    a, b = (xp.asarray(side, dtype=xp.float64).ravel() for side in (got, want))
    if len(b) == 0:
        return Deviation(None, max_error=0.0, nrmse=0.0)
    for which, values in (("reference", b), ("output", a)):
        if bad := int(xp.count_nonzero(~xp.isfinite(values))):
            return Deviation(f"{bad:,} of {len(values):,} values of the {which} are NaN or inf")

    low, high, peak = float(a.min()), float(a.max()), float(abs(b).max())
    scale = max(peak, -low, high) or 1.0  # Keeps the squares inside fp64's range.
    max_error = float(abs(a - b).max())
    a, b = a / scale, b / scale
    norm_a, norm_b = float(xp.linalg.norm(a)), float(xp.linalg.norm(b))
    nrmse = float(xp.linalg.norm(a - b)) / norm_b if norm_b else (None if max_error else 0.0)
    cosine = float(a @ b) / norm_a / norm_b if norm_a and norm_b else None
    figures = max_error, nrmse, cosine, low, high

    if xp is np and want.dtype.kind in "biu":
        differing = int(np.count_nonzero(got != want))
        kind = "booleans" if want.dtype.kind == "b" else "indices"
        verdict = f"{differing:,} of {want.size:,} {kind} differ" if differing else None
        return Deviation(verdict, *figures, least_tolerance=nrmse)
    if nrmse is None:
        verdict = f"the reference is zero, or all but, and the output is off by {max_error:.3g}"
        return Deviation(verdict, *figures)

    wild = f"one value is off by {max_error:.3g}, where the reference peaks at {peak:.3g}"
    needs = {
        f"nRMSE {nrmse:.3g} is over the tolerance of {limit:g}": nrmse,
        wild: max_error / PEAK_FACTOR / (peak or 1),
    }
    # What is under a hundredth, and under fp16's rounding of the peak, is noise on any scale.
    noise = min(0.01, 5e-4 * peak)
    if peak > 1 and max_error > noise:  # Probabilities are on one scale, however small some are.
        for axis in sorted({1, want.ndim - 1} & {*range(want.ndim)}):
            shape = math.prod(want.shape[:axis]), want.shape[axis], -1
            groups = _small_columns(xp, a.reshape(shape), b.reshape(shape), noise / scale)
            for columns, error in groups:
                where = f"{len(columns):,} of axis {axis}, from index {columns[0]}"
                text = f"its small columns ({where}) have an nRMSE of {error:.3g}"
                needs[text] = max(error / COLUMN_FACTOR, error - COLUMN_SLACK)
    verdict = next((text for text, need in needs.items() if need > limit), None)
    return Deviation(verdict, *figures, least_tolerance=max(needs.values()))


def _small_columns(xp: Any, got: Any, want: Any, noise: float) -> Iterator[tuple[list[int], float]]:
    """Each group along the middle axis that is far smaller than the rest, and its own nRMSE."""
    peaks = to_numpy(xp.amax(abs(want), (0, 2)))
    if not (peaks[peaks > noise] * _GAP <= peaks.max()).any():
        return
    # A nearly dead ReLU channel is small because it is mostly zero, and has no scale of its own.
    counts = to_numpy(xp.count_nonzero(want, (0, 2)))
    order = np.flatnonzero((peaks > noise) & (counts >= counts[peaks.argmax()] / 2))
    order = order[np.argsort(peaks[order])]
    gaps = peaks[order[1:]] / peaks[order[:-1]]
    unlikely = np.cumsum(counts[order[:-1]]) * np.log(gaps) > math.log(_ODDS)
    for last in np.flatnonzero((gaps >= _GAP) & unlikely):
        columns = np.sort(order[: last + 1]).tolist()
        error = got[:, columns] - want[:, columns]
        if abs(error).max() > noise:
            nrmse = xp.linalg.norm(error) / xp.linalg.norm(want[:, columns])
            yield columns, float(nrmse)


@dataclass(frozen=True)
class Comparison:
    """Each output against its reference. The single figures are the worst over the outputs."""

    outputs: dict[str, Deviation]
    tolerance: Tolerance
    intermittent: bool = False
    """Whether other runs on the same input passed."""

    @property
    def problem(self) -> str | None:
        problems = [f"{name}: {d.problem}" for name, d in self.outputs.items() if d.problem]
        return "; ".join(problems) or None

    @property
    def passed(self) -> bool:
        return self.problem is None

    @property
    def nrmse(self) -> float | None:
        return self._worst("nrmse")

    @property
    def max_error(self) -> float | None:
        return self._worst("max_error")

    def require(self) -> "Comparison":
        """Raise unless the comparison passed."""
        if self.problem:
            raise MismatchError(self.problem)
        return self

    def table(self) -> "pd.DataFrame":
        """A row for each output, rounded for reading. `outputs` has the figures themselves."""
        import pandas as pd  # Here, so that running an engine does not wait for it.

        return pd.DataFrame(map(_row, self.outputs.values()), index=list(self.outputs))

    def __bool__(self) -> bool:
        return self.passed

    def _worst(self, figure: str) -> float | None:
        values = [getattr(found, figure) for found in self.outputs.values()]
        return None if None in values else max(values)


def compare(actual: Any, reference: Any, precision: str | Tolerance = "fp32") -> Comparison:
    """Compare tensors or arrays, or dicts of them by name, at the tolerance of `precision`.

    Shapes are never broadcast, and NaN or inf on either side never passes.
    """
    tolerance = tolerance_for(precision)
    if not 0 <= tolerance.nrmse < float("inf"):
        raise UsageError(f"a tolerance of {tolerance.nrmse} would decide nothing")
    got, want = _by_name(actual, like=reference), _by_name(reference, like=actual)
    if not want or got.keys() != want.keys():
        raise UsageError(f"the outputs are {list(got)}, but the reference has {list(want)}")
    return Comparison({n: deviation(got[n], want[n], tolerance.of(n)) for n in want}, tolerance)


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    return max(comparisons, key=lambda found: (not found, found.intermittent, found.nrmse or 0))


def _row(found: Deviation) -> dict[str, str]:
    figures = {name: getattr(found, name) for name in _FORMATS}
    shown = {name: "" if x is None else format(x, _FORMATS[name]) for name, x in figures.items()}
    return shown | {"verdict": found.problem or "passed"}


def _by_name(value: Any, like: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    only_name = next(iter(like)) if isinstance(like, Mapping) and len(like) == 1 else "output"
    return {only_name: value}
