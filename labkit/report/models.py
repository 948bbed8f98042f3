"""Whether a checked model got worse or better between two runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePath

from labkit.records.chapter import Record
from labkit.records.environment import flatten
from labkit.records.stored import Row

# "passed" and "partial" rank alike: that a GPU ran it is no merit of the model.
_RANK = {"repaired": 1, "failed": 2}
# Without one of these, a check cannot find all that it can with it.
_MEANS = {"gpu.name": "a GPU", "tensorrt.version": "TensorRT"}


@dataclass(frozen=True)
class Checked:
    """What a check found. `findings` is None in a record that has only their counts."""

    name: str
    rank: int
    found: int
    unrepaired: int
    findings: list[Row] | None = None

    def __str__(self) -> str:
        count = f"{self.found} finding{'s' * (self.found != 1)}"
        some = f", {self.unrepaired} unrepaired" if self.unrepaired < self.found else ""
        return ("nothing found", f"repaired ({count})", f"failed ({count}{some})")[self.rank]


@dataclass(frozen=True)
class ModelChange:
    """`verdict` is "worse", "better" or "unproven". `findings` are those that made it worse."""

    verdict: str
    what: str
    findings: list[Row]


def checks_of(record: Record | None) -> list[Checked]:
    if record is None:
        return []
    checks = []
    for row in record.checks:
        name, findings = f"{PurePath(row['model']).name} in {row['precision']}", row["findings"]
        left = sum(not found.get("repaired") for found in findings)
        checks.append(Checked(name, _RANK.get(row["status"], 0), len(findings), left, findings))
    counts = {row["name"]: row["value"] for row in record.measurements}
    if checks or counts.get("findings") is None:
        return checks
    model = PurePath(str(record.parameters.get("model") or "the model")).name
    precision = record.parameters.get("precision")
    found, left = int(counts["findings"]), int(counts.get("unrepaired_findings") or 0)
    name = f"{model} in {precision}" if precision else model
    return [Checked(name, bool(found) + bool(left), found, left)]


def judge_models(before: Record | None, after: Record) -> Iterator[ModelChange]:
    """Checks are paired by model and precision, and those that are left over in their order."""
    olds, news = checks_of(before), checks_of(after)
    pairs: list[tuple[Checked | None, Checked | None]] = []
    for one in list(olds):
        if namesake := next((other for other in news if other.name == one.name), None):
            pairs.append((one, namesake))
            olds.remove(one)
            news.remove(namesake)
    had, has = flatten(before.environment if before else {}), flatten(after.environment)
    lacking = [means for key, means in _MEANS.items() if key in had and key not in has]
    for old, new in [*pairs, *zip_longest(olds, news)]:
        if old and new:
            yield from _judge(old, new, lacking)
        elif old and after.status != "failed":  # A failed chapter has said why.
            yield ModelChange("worse", f"{old.name} is no longer checked", [])
        elif new and new.rank == _RANK["failed"] and not (before and before.status == "failed"):
            yield ModelChange("worse", f"{new.name} is new, and {new}", new.findings or [])


def _judge(old: Checked, new: Checked, lacking: list[str]) -> Iterator[ModelChange]:
    known = {(found["code"], found.get("node")) for found in old.findings or []}
    fresh = [f for f in new.findings or [] if (f["code"], f.get("node")) not in known]
    more = new.found > old.found or new.unrepaired > old.unrepaired
    others = bool(fresh) and old.findings is not None
    what = f"{new.name} went from {old} to {new}"
    what += f"; A checked {old.name}" if old.name != new.name else ""
    if new.rank > old.rank or (new.rank == old.rank and (more or others)):
        yield ModelChange("worse", what, fresh or new.findings or [])
    elif (new.rank, new.found, new.unrepaired) < (old.rank, old.found, old.unrepaired):
        what += f"; this run lacks {' and '.join(lacking)}" if lacking else ""
        yield ModelChange("unproven" if lacking else "better", what, [])
