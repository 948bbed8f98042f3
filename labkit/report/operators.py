"""A record's operator map in a line, and what another run gained and broke."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.records.stored import Row

SIDES = {"tensorrt": "on TensorRT alone", "labkit": "through labkit"}
_WORKS = ("right", "repaired", "builds")
_FAULTS = ("wrong", "crashed")


def summarise(rows: list[Row]) -> tuple[str, str]:
    """How many tests are right on each side, and the operators at fault, if there are any."""

    def operators(side: str, outcome: str) -> str:
        return ", ".join(sorted({row["operator"] for row in rows if row[side] == outcome}))

    total = sum(len(row["tests"]) for row in rows)
    alone, helped = (sum(len(r["tests"]) for r in rows if r[side] in _WORKS) for side in SIDES)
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
class OperatorChange:
    """The tests of one operator whose outcome, on one side, went from `before` to `after`."""

    side: str
    operator: str
    before: str
    after: str
    tests: list[str]

    @property
    def verdict(self) -> str:
        """A refusal in place of a wrong result or a crash is a gain."""
        return "broke" if self.after in _FAULTS or self.before in _WORKS else "gained"

    @property
    def regression(self) -> bool:
        """A new refusal by TensorRT is none, as long as labkit repairs it."""
        return self.after in _FAULTS or (self.verdict == "broke" and self.side == "labkit")

    def __str__(self) -> str:
        went = f"went from {self.before} to {self.after}"
        return f"{self.operator} {SIDES[self.side]} {went}: {', '.join(self.tests)}"


@dataclass(frozen=True)
class MapChange:
    """`shared` counts the tests that both runs have. What broke comes first in `changes`."""

    shared: int
    changes: list[OperatorChange]

    def count(self, side: str, verdict: str) -> int:
        return sum(len(c.tests) for c in self.changes if (c.side, c.verdict) == (side, verdict))

    def __str__(self) -> str:
        sides = (
            f"{self.count(side, 'gained')} gained and {self.count(side, 'broke')} broke {words}"
            for side, words in SIDES.items()
        )
        found = "; ".join(sides) if self.changes else "none changed"
        return f"of {self.shared} tests that both have, {found}"


def judge_operators(before: list[Row], after: list[Row]) -> MapChange:
    olds, news = ({test: row for row in rows for test in row["tests"]} for rows in (before, after))
    shared, moved = sorted(olds.keys() & news.keys()), defaultdict(list)
    for test in shared:
        old, new = olds[test], news[test]
        for side in _sides_that_differ(old, new):
            moved[side, new["operator"], old[side], new[side]].append(test)
    changes = [OperatorChange(*key, tests) for key, tests in moved.items()]
    return MapChange(len(shared), sorted(changes, key=lambda c: (c.verdict, c.side, c.operator)))


def _sides_that_differ(old: Row, new: Row) -> Iterator[str]:
    for side in SIDES:
        works = [row for row in (old, new) if row[side] in _WORKS]
        # An engine that was only built may be just as wrong, or hang, as the one that ran.
        untried = any(not row["ran"] for row in works) and old["ran"] != new["ran"]
        unknown = untried and (old[side] in _FAULTS or new[side] in _FAULTS)
        if old[side] != new[side] and len(works) < 2 and not unknown:
            yield side
