"""What differs between two runs, their checked models included.

The margins come from sound runs on an H200. docs/reports.md has the figures.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import PurePath

from labkit.base.comparing import beyond_noise, noise_of
from labkit.base.records.chapter import Record
from labkit.base.records.check import figure, used
from labkit.base.records.check_rows import UNRECORDED, outcome
from labkit.base.records.measurements import Measurement
from labkit.base.records.stored import Row

# A spread tells of one series. Between runs, the median of even a steady one drifts this much.
DRIFT = 0.03
# How much slower, on top of the noise, a time must be to count as a regression.
TOLERANCE = 0.10
_HOST_TOLERANCE = 1.0
# The noise assumed for a time that was stored without a spread.
_LONE_NOISE = 0.5
# Another choice of kernels moves an error by a few percent, and a lost precision by 8× or more.
_ERROR_GROWTH, _ROUNDING = 3.0, 1e-5
PLAINLY_WRONG = 0.25  # The widest tolerance of any precision.

_HOST_CLOCKS = ("host_time", "end_to_end_time")
# Every other yes or no is a check that passes with yes.
_YES_IS_BAD = ("trap_is_live", "product_left_in_torch")
# "passed" and "partial" rank alike: that a GPU ran it is no merit of the model.
_RANK = {"passed": 0, "partial": 0, "repaired": 1, "hybrid": 2, "failed": 3}
# Of what a metric's limit allows. Another choice of kernels moves a figure by less.
_NOTABLE = 0.25
SIDES = {"tensorrt": "on TensorRT alone", "labkit": "through labkit"}
WORKS, _FAULTS = ("right", "repaired", "builds"), ("wrong", "crashed")


@dataclass(frozen=True)
class Change:
    """`ratio` is the new value over the old. `verdict` is empty where there is nothing to judge."""

    ratio: float | None = None
    verdict: str = ""
    noise: float | None = None
    regression: bool = False

    @property
    def factor(self) -> str:
        """To go before the verdict: half the time is "2.00×" faster, and never "0.50×"."""
        ratio = self.ratio or 0
        if self.verdict in ("faster", "lower", "better") and ratio:
            ratio = 1 / ratio
        return f"{ratio:.2f}×" if 0.1 <= ratio < 100 else f"{float(f'{ratio:.2g}'):g}×"


@dataclass(frozen=True)
class Difference:
    """One thing that is not as in the baseline, in words. `findings` made a model worse."""

    verdict: str
    what: str
    regression: bool = False
    findings: Sequence[Row] = ()
    run: str = ""
    chapter: str = ""


def worse(what: str, reason: str | None = None, findings: Sequence[Row] = ()) -> Difference:
    return Difference("worse", f"{what}: {reason}" if reason else what, True, findings)


def judge(
    old: Measurement | None, new: Measurement | None, tolerance: float, untimed: bool
) -> Change:
    """In an `untimed` chapter no time has a spread, so lone times count."""
    if not old or not new or old.value is None or new.value is None:
        return Change()
    if isinstance(old.value, bool) and old.value != new.value:
        is_bad = new.value == (new.name in _YES_IS_BAD)
        return Change(verdict="worse" if is_bad else "better", regression=is_bad)
    # A difference of two times can change its sign, and then has no ratio.
    ratio = new.value / old.value if old.value and new.value / old.value >= 0 else None
    if old.name.endswith("nrmse") and new.value > max(_ERROR_GROWTH * old.value, _ROUNDING):
        return Change(ratio, "worse", regression=old.value < PLAINLY_WRONG)
    if not ratio or old.value < 0 or isinstance(old.value, bool):
        return Change()
    if old.spread is not None or new.spread is not None:
        shares = ((old.spread or 0) / old.value, (new.spread or 0) / new.value)
        noise = noise_of(*shares, at_least=DRIFT)
        margin = max(tolerance, _HOST_TOLERANCE) if old.name in _HOST_CLOCKS else tolerance
        verdict = beyond_noise(ratio, noise, "slower", "faster")
        return Change(ratio, verdict, noise, ratio > 1 + noise + margin)
    if old.noise is not None or new.noise is not None:
        # A speed-up also falls when its baseline gets faster, so only the times can regress.
        noise = noise_of(old.noise or 0, new.noise or 0, at_least=DRIFT)
        return Change(ratio, beyond_noise(ratio, noise, "higher", "lower"), noise)
    if untimed and old.is_time:
        verdict = beyond_noise(ratio, _LONE_NOISE, "slower", "faster")
        return Change(ratio, verdict, _LONE_NOISE, ratio > 1 + _LONE_NOISE + tolerance)
    return Change(ratio)


def judge_models(before: Record | None, after: Record) -> Iterator[Difference]:
    """Checks are paired by model and precision, and those that are left over in their order."""
    olds, news = list(before.checks if before else ()), list(after.checks)
    pairs: list[tuple[Row | None, Row | None]] = []
    for one in list(olds):
        if namesake := next((other for other in news if _name(other) == _name(one)), None):
            pairs.append((one, namesake))
            olds.remove(one)
            news.remove(namesake)
    had, has = before.environment if before else {}, after.environment
    is_blind = any(had.get(means) and not has.get(means) for means in ("gpu", "tensorrt"))
    for old, new in [*pairs, *zip_longest(olds, news)]:
        if old and new:
            yield from _judge_findings(old, new, is_blind)
            yield from _judge_metrics(old, new)
        elif old and after.status != "failed":  # A failed chapter has said why.
            yield worse(f"{_name(old)} is no longer checked")
        elif new and new["status"] == "failed" and not (before and before.status == "failed"):
            yield worse(f"it also checks {_outcome(new)}", findings=new["findings"])


def _judge_metrics(old: Row, new: Row) -> Iterator[Difference]:
    """Both figures are set against the earlier limit, so that a looser one hides nothing."""
    now = {(row["metric"], row["output"]): row for row in new.get("metrics", ())}
    for was in old.get("metrics", ()):
        what = f"{_name(new)}: {was['metric']} of {was['output']!r}"
        if (row := now.get((was["metric"], was["output"]))) is None:
            yield worse(f"{what} is no longer measured")
        elif row["value"] is not None and was["value"] is not None:
            moved = used(was | {"value": row["value"]}) - used(was)
            if abs(moved) > _NOTABLE:
                what += f" went from {figure(was)} to {figure(row)}"
                yield worse(what) if moved > 0 else Difference("better", what)


def _place(finding: Row) -> tuple[str, str]:
    """The exporter numbers its nodes anew whenever torch or the graph around them changes."""
    return finding["code"], re.sub(r"^(node_\w+?)_\d+$", r"\1", finding["node"] or "")


def _judge_findings(old: Row, new: Row, is_blind: bool) -> Iterator[Difference]:
    """A run that lacks A's GPU or TensorRT `is_blind` to some findings."""
    known = set(map(_place, old["findings"]))
    fresh = [found for found in new["findings"] if _place(found) not in known]
    if any(found["code"] == UNRECORDED["code"] for found in (*old["findings"], *fresh)):
        fresh = []  # Only the counts can be compared.
    was, now = _faultiness(old), _faultiness(new)
    what = f"{_outcome(old)} became {_outcome(new)}"
    if now > was or (now[0] == was[0] and fresh):
        yield worse(what, findings=fresh or new["findings"])
    elif now < was:
        yield Difference("unproven" if is_blind else "better", what)


def _faultiness(check: Row) -> tuple[int, int, int]:
    """Its status's rank, how many of its findings are unrepaired, and how many it has."""
    findings = check["findings"]
    return _RANK[check["status"]], sum(not f.get("repaired") for f in findings), len(findings)


def _name(check: Row) -> str:
    return f"{PurePath(check['model']).name} in {check['precision']}"


def _outcome(check: Row) -> str:
    _, unrepaired, found = _faultiness(check)
    return f"{_name(check)} ({outcome(check['status'], found)}, {unrepaired} unrepaired)"


def judge_operators(before: list[Row], after: list[Row]) -> Iterator[Difference]:
    """One for the tests of an operator that, on one side, went from one outcome to another."""
    olds, news = ({test: row for row in rows for test in row["tests"]} for rows in (before, after))
    moved = defaultdict(list)
    for test, side in product(sorted(olds.keys() & news.keys()), SIDES):
        old, new = olds[test], news[test]
        works = [row for row in (old, new) if row[side] in WORKS]
        # An engine that was only built may be just as wrong, or hang, as the one that ran.
        untried = any(not row["ran"] for row in works) and old["ran"] != new["ran"]
        unknown = untried and (old[side] in _FAULTS or new[side] in _FAULTS)
        if old[side] != new[side] and len(works) < 2 and not unknown:
            moved[side, new["operator"], old[side], new[side]].append(test)
    for (side, operator, was, now), tests in sorted(moved.items()):
        # A refusal in place of a fault is a gain. TensorRT's own is no regression if repaired.
        broke = now in _FAULTS or was in WORKS
        regression = now in _FAULTS or (broke and side == "labkit")
        what = f"{operator} {SIDES[side]} went from {was} to {now}: {', '.join(tests)}"
        yield Difference("broke" if broke else "gained", what, regression)
