"""A check on one screen. check.json and the page have the rest."""

import re

from labkit.base.records.check import CheckResult
from labkit.base.records.check_rows import COLUMNS, LINES, finding_lines, wrapped


def screen(result: CheckResult, columns: int = COLUMNS) -> list[str]:
    """Paths are never broken, so that they can be copied."""
    above = [*wrapped(result.verdict, columns), ""]
    below = wrapped(_speed(result), columns) if result.speed else []
    if gaps := [re.split(r"[.:](?: |$)", gap)[0] for gap in result.not_checked]:
        said = "; ".join(gap[0].lower() + gap[1:] for gap in gaps)
        below += wrapped(f"Not checked: {said}.", columns, 3)
    notes = f", with {len(result.notes)} note(s)" if result.notes else ""
    below.append(f"Report{notes}: {result.folder / 'report.html'}")
    if result.recommended:
        below.append(f"To use it: import labkit; model = labkit.load({str(result.bundle)!r})")
    room = LINES - len(above) - len(below) - 1
    findings = finding_lines([vars(found) for found in result.findings], room, columns)
    return [*above, *findings, "", *below] if findings else [*above, *below]


def _speed(result: CheckResult) -> str:
    ours = result.speed or {}
    said = f"Speed: {ours['end_to_end_ms']:.3g} ms a call on {ours['device']}"
    for rival in (row for row in result.timings if row["name"] == ours.get("over")):
        said += f", {ours['speedup']:.3g}× as fast as {rival['name']}"
        said += "" if rival["device"] == ours["device"] else f" on {rival['device']}"
        said += f" ({rival['end_to_end_ms']:.3g} ms)"
    return f"{said}."
