"""Whether a checked model got worse or better between two runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePath

from labkit.records.chapter import Record
from labkit.records.check_rows import Tally, tallies
from labkit.records.environment import flatten
from labkit.records.scores import figure, used
from labkit.records.stored import Row

# "passed" and "partial" rank alike: that a GPU ran it is no merit of the model.
_RANK = {"repaired": 1, "hybrid": 2, "failed": 3}
# Of what a metric's limit allows. Another choice of kernels moves a figure by less.
_NOTABLE = 0.25
# Without one of these, a check cannot find all that it can with it.
_MEANS = {"gpu.name": "a GPU", "tensorrt.version": "TensorRT"}


@dataclass(frozen=True)
class Checked:
    """What a check found. `findings` is None in a record that has only their counts."""

    name: str
    tally: Tally
    findings: list[Row] | None
    metrics: list[Row]

    @property
    def rank(self) -> int:
        return _RANK.get(self.tally.status, 0)


@dataclass(frozen=True)
class ModelChange:
    """`verdict` is "worse", "better" or "unproven". `findings` are those that made it worse."""

    verdict: str
    what: str
    findings: list[Row]


def checks_of(record: Record | None) -> list[Checked]:
    if record is None:
        return []
    asked, checks = record.parameters, []
    rows = record.checks or [{key: asked.get(key) for key in ("model", "precision")}]
    for row, tally in zip(rows, tallies(record.checks, record.measurements), strict=False):
        model = PurePath(str(row["model"] or "the model")).name
        name = f"{model} in {row['precision']}" if row["precision"] else model
        checks.append(Checked(name, tally, row.get("findings"), row.get("metrics", [])))
    return checks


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
            yield from _judge_metrics(old, new)
        elif old and after.status != "failed":  # A failed chapter has said why.
            yield ModelChange("worse", f"{old.name} is no longer checked", [])
        elif new and new.rank == _RANK["failed"] and not (before and before.status == "failed"):
            yield ModelChange("worse", f"{new.name} is new, and {new.tally}", new.findings or [])


def _judge_metrics(old: Checked, new: Checked) -> Iterator[ModelChange]:
    """Both figures are set against the earlier limit, so that a looser one hides nothing."""
    now = {(row["metric"], row["output"]): row for row in new.metrics}
    for was in old.metrics:
        what = f"{new.name}: {was['metric']} of {was['output']!r}"
        if (row := now.get((was["metric"], was["output"]))) is None:
            yield ModelChange("worse", f"{what} is no longer measured", [])
        elif row["value"] is not None and was["value"] is not None:
            moved = used(was | {"value": row["value"]}) - used(was)
            if abs(moved) > _NOTABLE:
                what += f" went from {figure(was)} to {figure(row)}"
                yield ModelChange("worse" if moved > 0 else "better", what, [])


def _judge(old: Checked, new: Checked, lacking: list[str]) -> Iterator[ModelChange]:
    known = {(found["code"], found.get("node")) for found in old.findings or []}
    fresh = [f for f in new.findings or [] if (f["code"], f.get("node")) not in known]
    was, now = old.tally, new.tally
    more = now.found > was.found or now.unrepaired > was.unrepaired
    others = bool(fresh) and old.findings is not None
    what = f"{new.name} went from “{was}” to “{now}”"
    if was.status == now.status and was.unrepaired != now.unrepaired < now.found:
        what += f", with {now.unrepaired} unrepaired where A had {was.unrepaired}"
    what += f"; A checked {old.name}" if old.name != new.name else ""
    if new.rank > old.rank or (new.rank == old.rank and (more or others)):
        yield ModelChange("worse", what, fresh or new.findings or [])
    elif (new.rank, now.found, now.unrepaired) < (old.rank, was.found, was.unrepaired):
        what += f"; this run lacks {' and '.join(lacking)}" if lacking else ""
        yield ModelChange("unproven" if lacking else "better", what, [])
