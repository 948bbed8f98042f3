"""Runs side by side. The first is the baseline, and each of the others is judged against it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from labkit.numerics import beyond_noise
from labkit.records.chapter import by_number
from labkit.records.environment import differences, facts, finer_facts, flatten
from labkit.records.measurements import Measurement, measurements_of
from labkit.records.runs import Run
from labkit.records.stored import Row
from labkit.report.changes import TOLERANCE, Change, is_check, judge
from labkit.report.models import Checked, ModelChange, checks_of, judge_models
from labkit.report.operators import MapChange, judge_operators
from labkit.report.pages import quantity

# A chapter that the baseline lacks is at fault only if it does not reach its end.
_RANK = {"passed": 0, "partial": 1, "absent": 2, "failed": 3, "unfinished": 3, "unreadable": 3}


@dataclass(frozen=True)
class Line:
    """One measurement in each run, its change from the baseline's, and why a run has no value."""

    subject: Measurement
    cells: list[Measurement | None]
    changes: list[Change]
    reasons: list[str | None]

    @property
    def values(self) -> list[float | None]:
        return [cell.value if cell else None for cell in self.cells]


@dataclass(frozen=True)
class Speed:
    """A chapter's times against the baseline's: their geometric mean, and the widest gap.

    `alone` counts the times that only the baseline has, and those that only this run has.
    """

    change: Change
    tally: Counter[str]
    widest: Line | None
    alone: tuple[int, int]

    @classmethod
    def of(cls, lines: Sequence[Line], index: int) -> "Speed":
        have = Counter((ln.values[0] is not None, ln.values[index] is not None) for ln in lines)
        alone = have[True, False], have[False, True]
        both = [(line, c) for line in lines if (c := line.changes[index]).noise is not None]
        if not both:
            return cls(Change(), Counter(), None, alone)
        ratio = geometric_mean(change.ratio or 1 for _, change in both)
        noise = median(change.noise or 0 for _, change in both)
        mean = Change(ratio, beyond_noise(ratio, noise, "slower", "faster"), noise)
        gaps = [(abs(math.log(c.ratio or 1)), line) for line, c in both if c.verdict != "same"]
        widest = max(gaps, key=lambda gap: gap[0])[1] if gaps else None
        return cls(mean, Counter(change.verdict for _, change in both), widest, alone)


@dataclass(frozen=True)
class Flip:
    """A claim that one run reproduced, and that differs in another."""

    chapter: str
    statement: str
    claims: list[Row | None]


@dataclass(frozen=True)
class Regression:
    """Where a run is behind the baseline. On another board, it is called a difference."""

    run: str
    chapter: str
    what: str
    findings: Sequence[Row] = ()
    is_time: bool = False


class RunComparison:
    def __init__(self, runs: Sequence[Run], tolerance: float = TOLERANCE) -> None:
        self.runs, self.tolerance = runs, tolerance
        # Two runs may share a board and a folder's name, so each goes by its place in the call.
        self.letters = [chr(ord("A") + i) if i < 26 else str(i + 1) for i in range(len(runs))]
        self.later = list(enumerate(self.letters))[1:]
        self.other_boards = [k for i, k in self.later if not _same_board(runs[0], runs[i])]
        self.without_gpu = [index for index, run in enumerate(runs) if not _gpu(run)]
        self.chapters = sorted({name for run in runs for name in run.chapters}, key=by_number)
        self.lines = {chapter: self._lines(chapter) for chapter in self.chapters}
        self.flips = [flip for chapter in self.chapters for flip in self._flips(chapter)]
        self.models: list[tuple[str, str, ModelChange]] = [
            (letter, chapter, change)
            for index, letter in self.later
            for chapter, record in runs[index].records.items()
            for change in judge_models(runs[0].records.get(chapter), record)
        ]
        self.operators: dict[tuple[str, str], MapChange] = {
            (letter, chapter): judge_operators(old.operators, new.operators)
            for index, letter in self.later
            for chapter, new in runs[index].records.items()
            if (old := runs[0].records.get(chapter)) and old.operators and new.operators
        }
        found = [
            Regression(letter, chapter, change.what, change.findings)
            for letter, chapter, change in self.models
            if change.verdict == "worse"
        ]
        found += [r for i, _ in self.later for c in self.chapters for r in self._regressions(c, i)]
        self.regressions = sorted(found, key=lambda regression: regression.is_time)

    def stack_differences(self) -> dict[str, list[str | None]]:
        return differences([facts(run.environment) for run in self.runs])

    def finer_differences(self) -> dict[str, list[str | None]]:
        return differences([finer_facts(run.environment) for run in self.runs])

    def warnings(self) -> list[str]:
        named = dict(zip(self.letters, self.runs, strict=True))
        found = [f"{letter}: {notice}" for letter, run in named.items() for notice in run.notices()]
        chapters_by_difference = defaultdict(list)
        for chapter in self.chapters:
            having = {k: run.records[chapter] for k, run in named.items() if chapter in run.records}
            for name, values in differences([r.parameters for r in having.values()]).items():
                sides = ", ".join(f"{v!r} in {k}" for k, v in zip(having, values, strict=True))
                chapters_by_difference[f"{name} is {sides}"].append(chapter)
        return found + [
            f"Parameters differ, so ratios may mislead: {difference} ({', '.join(chapters)})."
            for difference, chapters in chapters_by_difference.items()
        ]

    def speeds(self, index: int) -> dict[str, Speed]:
        """For each chapter in which any run has a time."""
        timed = {chapter: self.times(chapter) for chapter in self.chapters}
        return {chapter: Speed.of(lines, index) for chapter, lines in timed.items() if lines}

    def checks(self, index: int, chapter: str) -> list[Checked]:
        return checks_of(self.runs[index].records.get(chapter))

    def times(self, chapter: str) -> list[Line]:
        """What a chapter's speed is judged by: its GPU times, or else whichever times it has."""
        timed = [line for line in self.lines[chapter] if line.subject.is_time and any(line.values)]
        return [line for line in timed if line.subject.name == "gpu_time"] or timed

    def notable(self, chapter: str) -> list[Line]:
        """Those times, any other that a run lacks, and whatever got decidedly better or worse."""
        times, lines = self.times(chapter), self.lines[chapter]
        shown = [line.subject.labels for line in times]
        in_all = {line.subject.name for line in lines if None not in line.values}

        def is_notable(line: Line) -> bool:
            time = line.subject
            if any(c.regression or c.verdict in ("better", "worse") for c in line.changes):
                return True
            if not (time.is_time and any(line.values) and None in line.values):
                return False
            # Not a shown time on another clock, nor a layer that merely has another name.
            return time.labels not in shown if is_check(time) else time.name not in in_all

        return [line for line in lines if line in times or is_notable(line)]

    def absence(self, index: int, chapter: str) -> str | None:
        """Why a run lacks something of a chapter, where it gives no reason for that very thing."""
        if (status := self.runs[index].status(chapter)) not in ("passed", "partial"):
            return "the chapter failed" if status == "failed" else f"the chapter is {status}"
        return "no GPU" if index in self.without_gpu and any(map(_gpu, self.runs)) else None

    def _lines(self, chapter: str) -> list[Line]:
        sides = [measurements_of(run.records.get(chapter)) for run in self.runs]
        nulls = [[cell for cell in side.values() if cell.value is None] for side in sides]
        untimed = all(measurement.spread is None for measurement in sides[0].values())
        lines, excuses = [], set()
        for key in {key: None for side in sides for key in side}:
            old, *later = cells = [side.get(key) for side in sides]
            changes = [
                judge(old, new, self.tolerance, untimed) if old and new else Change()
                for new in later
            ]
            subject = max(filter(None, cells), key=lambda cell: cell.value is not None)
            stand_ins = [cell or _excuse(subject, nulls[i]) for i, cell in enumerate(cells)]
            if subject.value is not None:
                excuses |= {null.key for null in stand_ins if null}
            reasons = [s.reason if s else self.absence(i, chapter) for i, s in enumerate(stand_ins)]
            lines.append(Line(subject, cells, [Change(), *changes], reasons))
        # A null that stands for another run's figures is shown beside those.
        return [ln for ln in lines if ln.subject.value is not None or ln.subject.key not in excuses]

    def _claims(self, chapter: str, index: int) -> dict[str, Row]:
        record = self.runs[index].records.get(chapter)
        return {claim["id"]: claim for claim in record.claims} if record else {}

    def _flips(self, chapter: str) -> Iterator[Flip]:
        sides = [self._claims(chapter, index) for index in range(len(self.runs))]
        for name, claim in {name: c for side in sides for name, c in side.items()}.items():
            if {side[name]["verdict"] for side in sides if name in side} >= {
                "reproduced",
                "differs",
            }:
                yield Flip(chapter, claim["statement"], [side.get(name) for side in sides])

    def _regressions(self, chapter: str, index: int) -> Iterator[Regression]:
        run, letter = self.runs[index], self.letters[index]
        before, after = self.runs[0].status(chapter), run.status(chapter)
        record = run.records.get(chapter)
        vanished = after == "absent" and before != "absent"
        if worsened := vanished or _RANK[after] > _RANK[before]:
            cause = record.note() if record else run.unreadable.get(chapter)
            yield Regression(letter, chapter, _because(f"was {before}, and is {after}", cause))
        if mapped := self.operators.get((letter, chapter)):
            yield from (Regression(letter, chapter, str(c)) for c in mapped.changes if c.regression)
        for line in self.lines[chapter]:
            if line.changes[index].regression:
                yield Regression(letter, chapter, _describe(line, index), (), line.subject.is_time)
        lost: dict[str | None, list[str]] = defaultdict(list)
        # A check with another outcome compares other graphs, so their errors go with its verdict.
        rejudged = any(model[:2] == (letter, chapter) for model in self.models)
        for line in self._losses(chapter, index):
            if not (rejudged and line.subject.name == "nrmse"):
                lost[line.reasons[index]].append(str(line.subject))
        claims = self._claims(chapter, index)
        for name, old in self._claims(chapter, 0).items() if record else ():
            new = claims.get(name, {"verdict": "not_run"})
            required = old.get("required") or new.get("required")
            if required and old["verdict"] == "reproduced" != new["verdict"]:
                now = "differs" if new["verdict"] == "differs" else "is not run"
                what = f"required claim {name} was reproduced, and {now}"
                yield Regression(letter, chapter, _because(what, new.get("reason")))
            elif old["verdict"] != "not_run" == new["verdict"]:
                lost[new.get("reason")].append(f"claim {name}")
        lacks = "does not measure" if letter in self.other_boards else "no longer measures"
        for reason, names in lost.items() if not worsened else ():  # The status has said why.
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield Regression(letter, chapter, _because(f"{lacks} {names[0]}{more}", reason))

    def _losses(self, chapter: str, index: int) -> Iterator[Line]:
        """What the baseline measured and this run did not."""
        lines = self.lines[chapter]
        still_measured = {line.subject.name for line in lines if line.values[index] is not None}
        for line in lines:
            if line.values[0] is None or line.values[index] is not None:
                continue
            # Labels such as a layer's name are findings, and differ between sound runs.
            old = line.subject
            if line.cells[index] or is_check(old) or old.name not in still_measured:
                yield line


def _gpu(run: Run) -> str | None:
    return flatten(run.environment).get("gpu.name")


def _same_board(one: Run, other: Run) -> bool:
    """A board that has lost its GPU, or whose records cannot be read, is still that board."""
    same_gpu = len({_gpu(one), _gpu(other)} - {None}) < 2
    return (one.board == other.board and same_gpu) or not (one.records and other.records)


def _excuse(missing: Measurement, nulls: Sequence[Measurement]) -> Measurement | None:
    """What was not timed is stored as one null, with fewer labels than its figures would have."""
    fitting = (
        null
        for null in nulls
        if (null.labels or null.name == missing.name)
        and null.labels.items() <= missing.labels.items()
    )
    return max(fitting, key=lambda null: null.name == missing.name, default=None)


def _because(what: str, reason: str | None) -> str:
    return f"{what}: {reason}" if reason else what


def _describe(line: Line, index: int) -> str:
    change = line.changes[index]
    text = f"{line.subject} went from {quantity(line.cells[0])} to {quantity(line.cells[index])}"
    if change.noise is not None:
        return f"{text}: {change.factor} as long, against noise of {change.noise:.0%}"
    return _because(text, line.reasons[index])
