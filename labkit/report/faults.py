"""The wrong results and failed builds in a record: findings about the board, and not gaps.

They are told from the rows' names, values and labels, as docs/format.md lists.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from labkit.records.chapter import Record
from labkit.records.check_rows import problems_counted
from labkit.records.measurements import Measurement, measurements_of
from labkit.records.stored import Row

WRONG = "is wrong"
_PLAINLY_WRONG = 0.25  # The widest tolerance of any precision.
_ON_PURPOSE = {"trap", "mistake"}


@dataclass(frozen=True)
class Fault:
    """`outcome` is "is wrong", "does not build" or "does not run". `row` is the evidence."""

    outcome: str
    row: Measurement

    @property
    def subject(self) -> str:
        """Such as "fp8", or "engine (batch: 8)"."""
        labels = dict(self.row.labels)
        name = next((labels.pop(k) for k in ("contender", "mode", "subject") if k in labels), None)
        rest = ", ".join(f"{key}: {value}" for key, value in labels.items() if value != name)
        return f"{name or 'an output'} ({rest})" if rest else str(name or "an output")

    @property
    def reason(self) -> str:
        is_error = self.row.name == "nrmse"
        return self.row.reason or (f"nRMSE {self.row.value:.3g}" if is_error else "")

    def explains(self, row: Measurement) -> bool:
        """Whether the row lacks its value because of this."""
        labels = self.row.labels
        if row.reason and row.reason == self.row.reason:
            return True
        as_baseline = row.labels | {"contender": row.labels.get("over")}
        if row.name == "speedup" and "contender" in labels:  # It has not its contenders' labels.
            sides = (row.labels, as_baseline)
            return any(all(side.get(k, v) == v for k, v in labels.items()) for side in sides)
        needs_a_result = row.name.endswith(("_time", "nrmse", "max_error"))
        return needs_a_result and _covers(labels, row.labels)


def faults(record: Record) -> list[Fault]:
    """One for each thing at fault, however many rows tell of it."""
    found: list[Fault] = []
    for fault in _evidence(record):
        labels = fault.row.labels
        alike = (each.row.labels for each in found if _one_subject(each.row.labels, labels))
        if not any(_covers(each, labels) for each in alike):
            found.append(fault)
    return found


def unmeasured(record: Record) -> list[Measurement]:
    """A null for each reason that neither a fault, a check nor a skipped step accounts for."""
    found = faults(record)
    nulls = [row for row in _attempted(record) if row.value is None and row.name != "cosine"]
    if problems_counted(record.measurements):  # A check times only what it has found to be right.
        nulls = [row for row in nulls if "contender" not in row.labels and row.name != "nrmse"]
    told = {row.reason for row in nulls if any(fault.explains(row) for fault in found)}
    first: dict[str | None, Measurement] = {}
    for row in nulls:
        first.setdefault(row.reason, row)
    return [row for reason, row in first.items() if reason not in told]


def _covers(labels: Row, others: Row) -> bool:
    return labels.items() <= others.items() if labels else not others


def _one_subject(labels: Row, others: Row) -> bool:
    """A row that names none is about the chapter's first model, and not about all of them."""
    return labels.get("subject") == others.get("subject")


def _attempted(record: Record) -> list[Measurement]:
    skipped = {step["reason"] for step in record.not_run}
    rows = measurements_of(record).values()
    return [row for row in rows if row.value is not None or row.reason not in skipped]


def _evidence(record: Record) -> Iterator[Fault]:
    """The plainest first."""
    rows = [row for row in _attempted(record) if not _ON_PURPOSE & row.labels.keys()]

    def named(name: str) -> list[Measurement]:
        return [row for row in rows if row.name == name]

    def among(name: str, row: Measurement) -> list[Measurement]:
        alike = (other for other in named(name) if _one_subject(row.labels, other.labels))
        return [other for other in alike if row.labels.items() <= other.labels.items()]

    yield from (Fault("does not build", row) for row in named("builds") if row.value is False)
    for row in named("usable"):
        if row.value is False:
            ran = any(each.labels.get("on") != "ONNX Runtime" for each in among("nrmse", row))
            yield Fault(WRONG if ran else "does not run", row)
    yield from (Fault(WRONG, row) for row in named("matches") if row.value is False)
    if problems_counted(record.measurements):
        return  # The other rows are a check's, whose findings are about the model.
    for row in named("gpu_time"):
        if row.value is None and "contender" in row.labels and among("nrmse", row):
            yield Fault(WRONG, row)
    judged = [row.labels for row in named("matches")]
    for row in named("nrmse"):
        if row.value is None:  # As a comparison leaves it, of NaN or of another shape.
            is_wrong = any(each.value is None for each in among("max_error", row))
        else:
            is_wrong = row.value > _PLAINLY_WRONG
        if is_wrong and {k: v for k, v in row.labels.items() if k != "output"} not in judged:
            yield Fault(WRONG, row)
