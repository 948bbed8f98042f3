"""The operator map as a record's rows, and those as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from textwrap import wrap
from typing import Any

from labkit.base.records.stored import Row
from labkit.errors import UsageError

ORDINARY = "_first_output_only"
"""Ends the name of a test that stands for an operator's use without its optional outputs."""
_REQUIRED = ("operator", "tensorrt", "labkit", "ran")
_SHARED = (*_REQUIRED, "tensorrt_detail", "labkit_detail", "available")
_WORST_FIRST = ("wrong", "crashed", "refused", "repaired", "right", "builds")


def operator_rows(outcomes: Any) -> list[Row]:
    """A row for the tests of one operator that ended alike, and for the same reasons."""
    if not {"test", *_REQUIRED} <= set(getattr(outcomes, "columns", ())):
        raise UsageError("the outcomes must be the table that map_operators() returns")
    rows: dict[tuple, Row] = {}
    for test in outcomes.to_dict("records"):
        shared = {key: test[key] for key in _SHARED if key in test}
        rows.setdefault(tuple(shared.values()), shared | {"tests": []})["tests"] += [test["test"]]
    return sorted(rows.values(), key=lambda r: (r["operator"], _WORST_FIRST.index(r["tensorrt"])))


def describe_operators(outcomes: Any, not_tested: Mapping[str, str] | None = None) -> str:
    """The table of `map_operators` as text: for each operator, every outcome with its reason."""
    return "\n".join(operator_lines(operator_rows(outcomes), not_tested or {}))


def operator_lines(rows: Sequence[Row], not_tested: Mapping[str, str]) -> Iterator[str]:
    for operator, group in groupby(rows, itemgetter("operator")):
        own = list(group)
        tried = sum(len(row["tests"]) for row in own)
        how = "run" if own[0]["ran"] else "built and not run, so a wrong result would not show"
        yield f"{operator}: {tried} of {own[0].get('available', tried)} tests, {how}"
        if usual := [row for row in own if any(t.endswith(ORDINARY) for t in row["tests"])]:
            yield f"  An ordinary one, with no optional outputs: {_outcome(usual[0])}"
        yield f"  TensorRT alone: {_tally(own, 'tensorrt')}"
        yield f"  Through labkit: {_tally(own, 'labkit')}"
        for row in own:
            yield f"  - {_outcome(row)} ({len(row['tests'])})"
            for side, label in (("tensorrt", "alone"), ("labkit", "labkit")):
                yield from _wrapped(row.get(f"{side}_detail", ""), f"    {label}: ")
            yield from _wrapped(", ".join(row["tests"]), "    tests: ")
        yield ""
    for operator, reason in not_tested.items():
        yield f"{operator}: not tested, since {reason}."


def _outcome(row: Row) -> str:
    return f"{row['tensorrt']} alone, {row['labkit']} through labkit"


def _tally(rows: Sequence[Row], side: str) -> str:
    counts = Counter(row[side] for row in rows for _ in row["tests"])
    return ", ".join(f"{counts[each]} {each}" for each in _WORST_FIRST if each in counts)


def _wrapped(text: str, label: str) -> list[str]:
    return wrap(text, 100, initial_indent=label, subsequent_indent=" " * len(label))
