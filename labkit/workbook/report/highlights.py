"""What a run's summary picks out: headline figures, traps, faults and operators.

They are told from the rows' names, values and labels, as docs/reports.md lists.
"""

from dataclasses import dataclass

from labkit.base.files import read_data
from labkit.base.records.chapter import Record
from labkit.base.records.check_rows import STATUSES, problems_counted
from labkit.base.records.measurements import Measurement, measurements_of
from labkit.base.records.runs import Run
from labkit.base.records.stored import Row
from labkit.workbook.report.changes import PLAINLY_WRONG, SIDES, WORKS
from labkit.workbook.report.pages import figure

WRONG = "is wrong"
_ON_PURPOSE = {"trap", "mistake"}


def title(chapter: str) -> str:
    """Such as "02 TinyBlock"."""
    number, words = chapter.split("_", 1)
    words = read_data("report.json")["titles"].get(chapter, words.replace("_", " "))
    return f"{number} {words[0].upper()}{words[1:]}"


def checks(run: Run) -> list[tuple[str, int, Row]]:
    """Every check with its chapter and its place there, the worst first."""
    found = [(name, *each) for name, r in run.records.items() for each in enumerate(r.checks)]
    return sorted(found, key=lambda each: list(STATUSES).index(each[2]["status"]))


def headlines(run: Run) -> dict[tuple[str, str, str], Row]:
    """By chapter, subject and sides: the speed-ups that data/report.json picks, or the first."""
    picks, found = read_data("report.json")["headlines"], {}
    for chapter, record in run.records.items():
        first = {"subject": title(chapter).partition(" ")[2], "row": {"name": "speedup"}}
        for pick in picks.get(chapter, [first]):
            for row in _rows_like(record, pick["row"])[:1]:
                sides = pick.get("sides") or f"{row.get('contender')} over {row.get('over')}"
                if row.get("clock", "gpu") != "gpu":
                    sides += f", {row['clock']} time".replace("_", " ")
                found[chapter, pick["subject"], sides] = row
    return found


def traps(record: Record) -> dict[str, tuple[str, str]]:
    """For each trap, whether it is "live", "absent" or "not run", and where or why."""
    found = {}
    for trap, description in read_data("report.json")["traps"].items():
        rows = _rows_like(record, {"name": "trap_is_live", "trap": trap})
        # Without a GPU, the parser still shows whether it misreads a node.
        rows += _rows_like(record, {"name": "misread_settings", "trap": trap, "stage": "before"})
        tried = [row for row in rows if row["value"] is not None]
        live = [row for row in tried if row["value"]]
        if tried:
            on_gpu = any(row.get("on") == "gpu" for row in live or tried)
            found[description] = "live" if live else "absent", "" if on_gpu else "on the CPU"
        else:
            found[description] = "not run", rows[0].get("reason", "") if rows else ""
    return found


def _rows_like(record: Record, wanted: Row) -> list[Row]:
    return [row for row in record.measurements if wanted.items() <= row.items()]


def gap(claim: Row) -> str:
    """How this board's result stands to the published one."""
    here, published = claim["measured"], claim["published"]
    both = f"{figure(here)} here, against {figure(published)} published"
    if {type(here), type(published)} <= {int, float} and here * published > 0:
        return f"It is {both}: {here / published:.3g} times as much."
    return "It does not hold here." if here is False else f"It is {both}."


def summarise(rows: list[Row]) -> tuple[str, str]:
    """How many tests are right on each side, and the operators at fault, if there are any."""

    def operators(side: str, outcome: str) -> str:
        return ", ".join(sorted({row["operator"] for row in rows if row[side] == outcome}))

    total = sum(len(row["tests"]) for row in rows)
    alone, helped = (sum(len(r["tests"]) for r in rows if r[side] in WORKS) for side in SIDES)
    ran = all(row["ran"] for row in rows)
    counts = (
        f"Of {total} tests, {alone} {'are right' if ran else 'build'} on TensorRT alone and "
        f"{helped} through labkit.{'' if ran else ' None was run.'}"
    )
    faults = {
        "TensorRT computes wrongly": operators("tensorrt", "wrong"),
        "Wrong through labkit": operators("labkit", "wrong"),
        "Crashed or timed out through labkit": operators("labkit", "crashed"),
    }
    return counts, " ".join(f"{what}: {names}." for what, names in faults.items() if names)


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


def faults(record: Record) -> list[Fault]:
    """One for each thing at fault, however many rows tell of it. The plainest row speaks."""
    skipped = {step["reason"] for step in record.not_run}
    rows = [row for row in measurements_of(record).values() if _ON_PURPOSE.isdisjoint(row.labels)]
    rows = [row for row in rows if row.value is not None or row.reason not in skipped]
    # Beside a check's counts, errors and times are those of its findings about the model.
    is_check = problems_counted(record.measurements)
    found: list[Fault] = []
    for name in ("builds", "usable", "matches", *(() if is_check else ("gpu_time", "nrmse"))):
        for row in rows:
            outcome = row.name == name and _outcome(row, rows)
            if outcome and not any(is_about(row, fault.row) for fault in found):
                found.append(Fault(outcome, row))
    return found


def is_about(row: Measurement, thing: Measurement) -> bool:
    """Whether the row has all the thing's labels. Without a subject, it is the first model."""
    same_subject = row.labels.get("subject") == thing.labels.get("subject")
    has_labels = thing.labels.items() <= row.labels.items()
    return same_subject and has_labels and bool(thing.labels) == bool(row.labels)


def _outcome(row: Measurement, rows: list[Measurement]) -> str | None:
    def beside(name: str) -> list[Measurement]:
        return [other for other in rows if other.name == name and is_about(other, row)]

    match row.name, row.value:
        case "builds", False:
            return "does not build"
        case "usable", False if all(e.labels.get("on") == "ONNX Runtime" for e in beside("nrmse")):
            return "does not run"
        case "usable" | "matches", False:
            return WRONG
        case "gpu_time", None if "contender" in row.labels and beside("nrmse"):
            return WRONG
        case "nrmse", error:
            compared = {key: value for key, value in row.labels.items() if key != "output"}
            is_judged = any(other.name == "matches" and other.labels == compared for other in rows)
            # A comparison leaves both errors null for NaN, or for another shape.
            is_lost = error is None and any(other.value is None for other in beside("max_error"))
            if not is_judged and (is_lost or (error or 0) > PLAINLY_WRONG):
                return WRONG
    return None
