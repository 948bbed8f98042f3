"""A check of a model, as a row of a chapter's `checks`."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from textwrap import wrap

import msgspec

from labkit.base.records.check import FORMAT, final_metrics
from labkit.base.records.schema import Check
from labkit.base.records.stored import Row, inside, reading
from labkit.errors import UsageError

COLUMNS, LINES = 100, 24  # One screen.
PAGE = "report.html"
# Stands for a finding that a record has only counted.
UNRECORDED = {
    "code": "unrecorded",
    "node": None,
    "message": "The check's own files are not with this run.",
    "fix": "Run the chapter again.",
}
_MOST_UNRECORDED = 1000
_LISTS = ("changes", "notes", "not_checked")
# From the worst to the best.
STATUSES = {
    "failed": "not ready",
    "hybrid": "runs as a hybrid",
    "repaired": "repaired",
    "partial": "unproven",
    "passed": "matches",
}


def outcome(status: str, findings: int) -> str:
    """Such as "not ready: 2 problems"."""
    problems = {0: "no problem found", 1: "1 problem"}.get(findings, f"{findings} problems")
    return f"{STATUSES[status]}: {problems}"


def check_row(check: Row, page: str | None) -> Row:
    """`check` is what check.json holds, and `page` is relative to the run's folder."""
    row = {key: check[key] for key in ("model", "precision", "status", "verdict", "findings")}
    row["precision"] = check.get("applied") or row["precision"]
    if check.get("metrics"):
        row["metrics"] = final_metrics(check["metrics"])
    if check.get("sample_numbers"):
        row["sample_numbers"] = check["sample_numbers"]
    return row | {"page": page} | {key: list(check.get(key, ())) for key in _LISTS}


def problems_counted(measurements: list[Row]) -> tuple[int, int] | None:
    """How many findings chapter 09, or a copy of it, has measured, and how many are unrepaired."""
    values = {row["name"]: row["value"] for row in measurements}
    found, unrepaired = values.get("findings"), values.get("unrepaired_findings")
    return None if found is None or unrepaired is None else (int(found), int(unrepaired))


def unrecorded_checks(record: Row, folder: Path) -> list[Row]:
    """The first release's chapter 09 only counts its findings, and leaves the rest in check/.

    Copies of it share that folder, so a check that began after this chapter ended is another's.
    """
    if (counted := problems_counted(record["measurements"])) is None:
        return []
    found, unrepaired = counted
    with suppress(UsageError), reading(inside(folder, "check/check.json"), FORMAT, "") as check:
        msgspec.convert(check, Check)
        began, checked = (datetime.fromisoformat(each["started_at"]) for each in (record, check))
        in_time = not record["seconds"] or (checked - began).total_seconds() <= record["seconds"]
        if in_time and len(check["findings"]) == found:
            return [check_row(check, f"check/{PAGE}")]
    places = range(min(found, _MOST_UNRECORDED))
    check = {
        "model": str(record["parameters"].get("model") or "the model"),
        "precision": str(record["parameters"].get("precision") or "fp32"),
        "status": "failed" if unrepaired else "repaired" if found else "partial",
        "verdict": UNRECORDED["message"],
        "findings": [UNRECORDED | {"repaired": place >= unrepaired} for place in places],
    }
    return [check_row(check, None)]


def as_lines(check: Row) -> Iterator[str]:
    """The verdict and the findings as text."""
    yield f"{check['model']} in {check['precision']}: {check['verdict']}"
    yield from (f"  {line}" for line in finding_lines(check["findings"]))


def wrapped(text: str, columns: int, most: int | None = None) -> list[str]:
    return wrap(text, columns, max_lines=most, placeholder=" …", break_on_hyphens=False)


def _state(found: Row) -> str:
    if found.get("outside"):
        return "left outside TensorRT"
    return "repaired" if found.get("repaired") else "not repaired"


def grouped(findings: list[Row]) -> list[list[Row]]:
    """Findings that share their code, their fix and their state, with the repaired ones last."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for found in sorted(findings, key=lambda f: (bool(f.get("repaired")), not f.get("outside"))):
        groups.setdefault((found["code"], found["fix"], _state(found)), []).append(found)
    return list(groups.values())


def finding_lines(findings: list[Row], room: int = LINES, columns: int = COLUMNS) -> list[str]:
    """As many kinds in full as `room` lines hold, then only their headings, then a count."""
    groups, lines = grouped(findings), list[str]()
    for index, group in enumerate(groups):
        later, told = len(groups) - index - 1, list(_told(group, columns))
        if later and len(lines) + 1 >= room:
            return [*lines, f"and {later + 1} more kinds, in the report"]
        fits = len(lines) + len(told) + min(later, 4) <= room
        lines += told if fits or not index else told[:1]
    return lines


def _told(group: list[Row], columns: int) -> Iterator[str]:
    first = group[0]
    place = f" at node {first['node']}" if first["node"] else ""
    if first.get("module"):
        place = f" in {first['module']}"
    if len(group) > 1:
        place += f" and {len(group) - 1:,} more"
    yield f"{first['code']}{place} ({_state(first)})"
    for text in (first.get("source"), first["message"], f"Fix: {first['fix']}"):
        for line in wrapped(text or "", columns - 2, 3):
            yield f"  {line}"
