"""Runs side by side. The first is the baseline, and each of the others is judged against it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

from labkit.base.comparing import beyond_noise
from labkit.base.records.chapter import Record, by_number
from labkit.base.records.environment import differences, flatten
from labkit.base.records.measurements import Measurement, measurements_of
from labkit.base.records.runs import Run
from labkit.errors import listed
from labkit.workbook.report import changes
from labkit.workbook.report.changes import TOLERANCE, Change, Difference, worse
from labkit.workbook.report.highlights import faults, is_about
from labkit.workbook.report.pages import figure, quantity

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


class RunComparison:
    def __init__(self, runs: Sequence[Run], tolerance: float = TOLERANCE) -> None:
        self.runs, self.tolerance = runs, tolerance
        # Two runs may share a board and a folder's name, so each goes by its place in the call.
        self.letters = [chr(ord("A") + i) if i < 26 else str(i + 1) for i in range(len(runs))]
        self.later = list(enumerate(self.letters))[1:]
        self.other_boards = [k for i, k in self.later if not _same_board(runs[0], runs[i])]
        self.chapters = sorted({name for run in runs for name in run.chapters}, key=by_number)
        self.shared = {name for run in runs[1:] for name in run.records if name in runs[0].records}
        self.lines = {chapter: self._lines(chapter) for chapter in self.chapters}
        self.faults = [{name: faults(r) for name, r in run.records.items()} for run in runs]
        found = [
            replace(difference, run=letter, chapter=chapter)
            for index, letter in self.later
            for chapter in self.chapters
            for difference in self._differences(chapter, index)
        ]
        # Models that got worse come first and times last, since only the first may be shown.
        found.sort(key=lambda each: (not each.findings, each.verdict == "slower"))
        self.regressions = [each for each in found if each.regression]
        self.not_run = [each for each in found if each.verdict == "not run"]
        self.other_changes = [e for e in found if not e.regression and e not in self.not_run]

    def sections(self) -> dict[str, list[Difference]]:
        """The differences under their headings. To be behind on another board is no regression."""
        found, others = {}, self.other_boards
        if len(others) < len(self.later):
            found["Regressions"] = [each for each in self.regressions if each.run not in others]
        if others:
            behind = [each for each in self.regressions if each.run in others]
            found["Differences between boards, in A's favour"] = behind
        if self.not_run:
            found["Chapters not run, and so not compared"] = self.not_run
        return found | {"Other changes": self.other_changes}

    def troubles(self) -> dict[str, list[tuple[str, str]]]:
        """Each chapter and what is wrong in it, under the runs where it is. Shared ones go last."""
        where = defaultdict(list)
        for letter, run, found in zip(self.letters, self.runs, self.faults, strict=True):
            for chapter, record in run.records.items():
                told = [f"{fault.subject} {fault.outcome}" for fault in found[chapter]]
                if record.status == "failed":
                    told.append(f"it failed: {record.error}")
                if any(check["status"] == "failed" for check in record.checks):
                    told.append("a checked model is not ready")
                for what in told:
                    where[chapter, what].append(letter)
        grouped = defaultdict(list)
        for trouble in sorted(where, key=lambda trouble: len(where[trouble])):
            grouped[" and ".join(where[trouble])].append(trouble)
        return grouped

    def warnings(self) -> list[str]:
        found = []
        for letter, run in zip(self.letters, self.runs, strict=True):
            found += [f"{letter}: {notice}" for notice in run.notices()]
            for chapter in filter(self.runs[0].records.get, run.records):
                both = [each.records[chapter].parameters for each in (self.runs[0], run)]
                for name, (old, new) in differences(both).items():
                    sides = f"{name} is {old!r} in A, {new!r} in {letter} ({chapter})"
                    found.append(f"Parameters differ, so ratios may mislead: {sides}.")
        return found

    def speeds(self, index: int) -> dict[str, Change]:
        """For each chapter, the geometric mean of the times that this run shares with A."""
        found = {}
        for chapter in self.chapters:
            if shared := [line.changes[index] for line in self.shared_times(index, chapter)]:
                ratio = geometric_mean(change.ratio or 1 for change in shared)
                noise = median(change.noise or 0 for change in shared)
                found[chapter] = Change(ratio, beyond_noise(ratio, noise, "slower", "faster"))
        return found

    def shared_times(self, index: int, chapter: str) -> list[Line]:
        """The times that both this run and A have, of work that is right in both."""
        wrong = [fault.row for side in (0, index) for fault in self.faults[side].get(chapter, ())]
        shared = [line for line in self.times(chapter) if line.changes[index].noise is not None]
        return [line for line in shared if not any(is_about(line.subject, row) for row in wrong)]

    def times(self, chapter: str) -> list[Line]:
        """What a chapter's speed is judged by: its GPU times, or else whichever times it has."""
        timed = [line for line in self.lines[chapter] if line.subject.is_time and any(line.values)]
        return [line for line in timed if line.subject.name == "gpu_time"] or timed

    def absence(self, index: int, chapter: str) -> str | None:
        """Why a run lacks something of a chapter, where it gives no reason for that very thing."""
        if (status := self.runs[index].status(chapter)) not in ("passed", "partial"):
            return "the chapter failed" if status == "failed" else f"the chapter is {status}"
        return "no GPU" if not _gpu(self.runs[index]) and any(map(_gpu, self.runs)) else None

    def _lines(self, chapter: str) -> list[Line]:
        sides = [measurements_of(run.records.get(chapter)) for run in self.runs]
        nulls = [[cell for cell in side.values() if cell.value is None] for side in sides]
        untimed = all(measurement.spread is None for measurement in sides[0].values())
        lines = []
        for key in {key: None for side in sides for key in side}:
            old, *later = cells = [side.get(key) for side in sides]
            judged = [changes.judge(old, new, self.tolerance, untimed) for new in later]
            subject = max(filter(None, cells), key=lambda cell: cell.value is not None)
            stand_ins = [cell or _excuse(subject, nulls[i]) for i, cell in enumerate(cells)]
            reasons = [s.reason if s else self.absence(i, chapter) for i, s in enumerate(stand_ins)]
            lines.append(Line(subject, cells, [Change(), *judged], reasons))
        return lines

    def _differences(self, chapter: str, index: int) -> Iterator[Difference]:
        baseline, run = self.runs[0], self.runs[index]
        before, after = baseline.status(chapter), run.status(chapter)
        old, new = baseline.records.get(chapter), run.records.get(chapter)
        if not new and chapter not in run.unreadable:
            if old:
                yield Difference("not run", f"it is {before} in A")
            return
        if worsened := _RANK[after] > _RANK[before]:
            cause = new.note() if new else run.unreadable.get(chapter)
            yield worse(f"was {before}, and is {after}", cause)
        models = list(changes.judge_models(old, new)) if new else []
        yield from models
        for line in self.lines[chapter]:
            if line.changes[index].regression:
                yield _describe(line, index)
        lost: dict[str | None, list[str]] = defaultdict(list)
        for line in self._losses(chapter, index):
            # A check with another outcome compares other graphs, so their errors go with it.
            if not (models and line.subject.name == "nrmse"):
                lost[line.reasons[index]].append(str(line.subject))
        if old and new:
            yield from changes.judge_operators(old.operators, new.operators)
            yield from _judge_claims(old, new, lost)
        if not worsened:  # Or else the status has said why.
            for reason, names in lost.items():
                yield worse(f"does not measure {listed(names, 1)}", reason)

    def _losses(self, chapter: str, index: int) -> Iterator[Line]:
        """What the baseline measured and this run did not."""
        lines = self.lines[chapter]
        still_measured = {line.subject.name for line in lines if line.values[index] is not None}
        for line in lines:
            if line.values[0] is None or line.values[index] is not None:
                continue
            # Labels such as a layer's name are findings, and differ between sound runs.
            old = line.subject
            is_steady = isinstance(old.value, bool) or old.spread is not None or "nrmse" in old.name
            if line.cells[index] or is_steady or old.name not in still_measured:
                yield line


def _judge_claims(
    before: Record, after: Record, lost: dict[str | None, list[str]]
) -> Iterator[Difference]:
    """A claim that merely has no verdict any more is added to `lost`, under the reason."""
    claims = {claim["id"]: claim for claim in after.claims}
    for old in before.claims:
        name, new = old["id"], claims.get(old["id"], {"verdict": "not_run"})
        was, now = old["verdict"], new["verdict"]
        if (old.get("required") or new.get("required")) and was == "reproduced" != now:
            state = "differs" if now == "differs" else "is not run"
            yield worse(f"required claim {name} was reproduced, and {state}", new.get("reason"))
        elif was != "not_run" == now:
            lost[new.get("reason")].append(f"claim {name}")
        elif was not in ("not_run", now):
            sides = [f"{claim['verdict']} ({figure(claim['measured'])})" for claim in (old, new)]
            yield Difference("flipped", f"from {sides[0]} to {sides[1]}: {old['statement']}")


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


def _describe(line: Line, index: int) -> Difference:
    change = line.changes[index]
    text = f"{line.subject} went from {quantity(line.cells[0])} to {quantity(line.cells[index])}"
    if change.noise is None:
        return worse(text, line.reasons[index])
    text += f": {change.factor} as long, against noise of {change.noise:.0%}"
    return Difference("slower", text, regression=True)
