"""Runs side by side. The first is the baseline, and each of the others is judged against it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from labkit.records.environment import differences, facts, finer_facts
from labkit.records.measurements import Measurement, measurements_of
from labkit.records.runs import Run
from labkit.records.stored import Row
from labkit.report.changes import TOLERANCE, Change, is_check, judge
from labkit.report.pages import quantity

# A chapter that the baseline lacks is at fault only if it does not reach its end.
_RANK = {"passed": 0, "partial": 1, "absent": 2, "failed": 3, "unfinished": 3, "unreadable": 3}


@dataclass(frozen=True)
class Line:
    """One measurement in each run, and its change from the baseline's."""

    subject: Measurement
    cells: list[Measurement | None]
    changes: list[Change]

    @property
    def is_notable(self) -> bool:
        """A GPU time that could be compared, or anything that got decidedly better or worse."""
        verdicts = {change.verdict for change in self.changes} - {""}
        if verdicts and self.subject.name == "gpu_time":
            return True
        return bool(verdicts & {"better", "worse"}) or any(c.regression for c in self.changes)


@dataclass(frozen=True)
class Flip:
    """A claim that has not the same verdict in all the runs that have it."""

    chapter: str
    statement: str
    claims: list[Row | None]


@dataclass(frozen=True)
class Regression:
    run: str
    chapter: str
    what: str


class RunComparison:
    def __init__(self, runs: Sequence[Run], tolerance: float = TOLERANCE) -> None:
        self.runs, self.tolerance = runs, tolerance
        # Two runs may share a board and a folder's name, so each goes by its place in the call.
        self.letters = [chr(ord("A") + i) if i < 26 else str(i + 1) for i in range(len(runs))]
        self.chapters = sorted({name for run in runs for name in run.chapters})
        self.lines = {chapter: self._lines(chapter) for chapter in self.chapters}
        self.flips = [flip for chapter in self.chapters for flip in self._flips(chapter)]
        self.regressions = [
            Regression(self.letters[index], chapter, what)
            for index in range(1, len(runs))
            for chapter in self.chapters
            for what in self._regressions(chapter, index)
        ]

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

    def tally(self, index: int) -> dict[str, int]:
        """How many GPU times of a run are faster than the baseline's, the same, and slower."""
        lines = (line for lines in self.lines.values() for line in lines)
        verdicts = [ln.changes[index].verdict for ln in lines if ln.subject.name == "gpu_time"]
        return {verdict: verdicts.count(verdict) for verdict in ("faster", "same", "slower")}

    def _lines(self, chapter: str) -> list[Line]:
        sides = [measurements_of(run.records.get(chapter)) for run in self.runs]
        untimed = all(measurement.spread is None for measurement in sides[0].values())
        lines = []
        for key in {key: None for side in sides for key in side}:
            old, *later = cells = [side.get(key) for side in sides]
            changes = [
                judge(old, new, self.tolerance, untimed) if old and new else Change()
                for new in later
            ]
            lines.append(Line(next(filter(None, cells)), cells, [Change(), *changes]))
        return lines

    def _claims(self, chapter: str, index: int) -> dict[str, Row]:
        record = self.runs[index].records.get(chapter)
        return {claim["id"]: claim for claim in record.claims} if record else {}

    def _flips(self, chapter: str) -> Iterator[Flip]:
        sides = [self._claims(chapter, index) for index in range(len(self.runs))]
        for name, claim in {name: c for side in sides for name, c in side.items()}.items():
            if len({side[name]["verdict"] for side in sides if name in side}) > 1:
                yield Flip(chapter, claim["statement"], [side.get(name) for side in sides])

    def _regressions(self, chapter: str, index: int) -> Iterator[str]:
        run = self.runs[index]
        before, after = self.runs[0].status(chapter), run.status(chapter)
        record = run.records.get(chapter)
        vanished = after == "absent" and before != "absent"
        if worsened := vanished or _RANK[after] > _RANK[before]:
            cause = record.note() if record else run.unreadable.get(chapter)
            yield f"was {before}, and is {after}" + (f": {cause}" if cause else "")
        for line in self.lines[chapter]:
            if line.changes[index].regression:
                yield _describe(line, index)
        if not worsened:  # Otherwise the status has said why things are missing.
            yield from self._losses(chapter, index)

    def _losses(self, chapter: str, index: int) -> Iterator[str]:
        """What the baseline measured or judged and this run did not, a line for each reason."""
        present = [cell for line in self.lines[chapter] if (cell := line.cells[index])]
        still_measured = {cell.name for cell in present if cell.value is not None}
        nulls = [cell for cell in present if cell.value is None]
        lost = defaultdict(list)
        for line in self.lines[chapter]:
            old, new = line.cells[0], line.cells[index]
            if old is None or old.value is None or (new and new.value is not None):
                continue
            # Labels such as a layer's name are findings, and differ between sound runs.
            if new or is_check(old) or old.name not in still_measured:
                lost[new.reason if new else _excuse(old, nulls)].append(str(old))
        claims = self._claims(chapter, index)
        for name, claim in self._claims(chapter, 0).items():
            now: Mapping[str, str] = claims.get(name, {"verdict": "not_run"})
            if claim["verdict"] != "not_run" and now["verdict"] == "not_run":
                lost[now.get("reason")].append(f"claim {name}")
        for reason, names in lost.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield f"no longer measures {names[0]}{more}" + (f": {reason}" if reason else "")


def _excuse(missing: Measurement, nulls: Sequence[Measurement]) -> str | None:
    """What was not timed is stored as one null, with fewer labels than its figures would have."""
    fitting = (
        null.reason
        for null in nulls
        if (null.labels or null.name == missing.name)
        and null.labels.items() <= missing.labels.items()
    )
    return next(fitting, None)


def _describe(line: Line, index: int) -> str:
    change, subject = line.changes[index], line.subject
    old, new = (quantity(cell) for cell in (line.cells[0], line.cells[index]))
    text = f"{subject} went from {old} to {new}"
    if change.noise is not None:
        return f"{text}: {change.ratio:.2f}× as long, against noise of {change.noise:.0%}"
    reason = getattr(line.cells[index], "reason", None)
    return f"{text}: {reason}" if reason else text
