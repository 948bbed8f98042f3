"""A record's measurements as figures that can be matched between runs."""

import json
from dataclasses import dataclass, replace
from typing import Any

from labkit.workbook.record import Record, Row

_NOT_LABELS = ("name", "value", "unit", "reason")
_MEDIAN = ("statistic", "median")


@dataclass(frozen=True)
class Measurement:
    """One row. A median carries the `spread` that is stored in a row of its own."""

    name: str
    unit: str
    labels: dict[str, Any]
    value: float | None
    reason: str | None = None
    spread: float | None = None

    @property
    def key(self) -> str:
        return json.dumps([self.name, self.unit, self.labels], sort_keys=True)

    @property
    def label_text(self) -> str:
        """Such as "engine fp16, io: fp32". A time is a median unless it says otherwise."""
        shown = {key: value for key, value in self.labels.items() if (key, value) != _MEDIAN}
        bare = [str(shown.pop(key)) for key in ("contender", "statistic") if key in shown]
        return ", ".join([*bare, *(f"{key}: {value}" for key, value in shown.items())])

    def __str__(self) -> str:
        return f"{self.name} ({self.label_text})" if self.label_text else self.name


def labels_of(row: Row) -> Row:
    return {key: value for key, value in row.items() if key not in _NOT_LABELS}


def measurements_of(record: Record | None) -> dict[str, Measurement]:
    """By key, in the record's order."""
    rows = record.measurements if record else []
    every = (
        Measurement(r["name"], r["unit"], labels_of(r), r["value"], r.get("reason")) for r in rows
    )
    found = {measurement.key: measurement for measurement in every}
    for key, median in list(found.items()):
        if median.labels.get("statistic") == "median":
            twin = replace(median, labels=median.labels | {"statistic": "spread"})
            if spread := found.pop(twin.key, None):
                found[key] = replace(median, spread=spread.value)
    return found
