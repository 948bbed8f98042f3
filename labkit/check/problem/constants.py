"""The parts of a result that hold no tensor, which a bundle has to give back as they were."""

from dataclasses import dataclass
from typing import Any

from labkit.base.records.stored import Row
from labkit.engine.runtime.structure import (
    as_stored,
    constant,
    describe,
    parts_of,
)

_SHORTEST_SECRET = 8
_VARIES = (
    "its result holds a Python value that depends on the inputs, and a bundle would freeze it. "
    "Return it as a tensor"
)


@dataclass
class Constants:
    """`secrets` are the strings among the arguments."""

    secrets: list[str]
    problem: str | None = None
    """Why a bundle could not give every result that has been seen."""
    _first: Row | None = None

    def see(self, result: Any) -> None:
        stored = self.store(result)
        self._first = self._first or stored
        if stored != self._first:
            self.problem = self.problem or _VARIES

    def store(self, result: Any) -> Row:
        """During an export, a number that depends on the inputs is a SymInt or its like."""
        try:
            stored = as_stored(describe(result, lambda _: ""), constant)
        except TypeError as error:
            other = f"its result holds a {error}, which a bundle cannot give back"
            self.problem = self.problem or (_VARIES if str(error).startswith("Sym") else other)
            return {}
        for part in parts_of(stored):
            part.pop("seen", None)  # A bundle counts a cache's tokens itself.
            if isinstance(part.get("value"), str) and self._is_secret(part["value"]):
                self.problem = "its result repeats a string argument, which no bundle stores"
        return stored

    def _is_secret(self, text: str) -> bool:
        return any(s == text or (len(s) >= _SHORTEST_SECRET and s in text) for s in self.secrets)
