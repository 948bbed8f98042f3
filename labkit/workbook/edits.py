"""Noticing, in JupyterLab, that a chapter's parameters are no longer those in its record."""

import ast
import traceback
from collections.abc import Iterable
from typing import Any

from IPython.core.error import InputRejected

from labkit.errors import UsageError

_PLAIN = (str, int, float, list, tuple, dict, type(None))


class ParameterChangedError(UsageError, InputRejected):
    """IPython leaves a cell unrun if looking at its code raises this."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Edits:
    """A notebook may reuse a parameter's name, as for a loop, so not every new value is an edit.

    It is one if a cell assigns it outright, or if a cell runs again and would read it.
    """

    def __init__(self, namespace: dict[str, Any], parameters: Iterable[str]) -> None:
        self._namespace = namespace
        # Also the variables in the call, since it may pass one under another name.
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is namespace)
        named = {*parameters, *(name for frame in frames for name in frame.f_code.co_names)}
        self._begun = self._values(named)
        self._assigned: set[str] = set()
        self._read: dict[str, dict[str, str]] = {}
        self._change: str | None = None

    def begin_cell(self, cell: str, code: ast.Module) -> None:
        read = self._values(_names(code) - _names(code, ast.Store) & self._begun.keys())
        self._compare(self._read.setdefault(cell, read), read)
        self._assigned = {
            name
            for statement in code.body
            if isinstance(statement, ast.Assign | ast.AnnAssign)
            for name in _names(statement, ast.Store) - _names(statement)
        }

    def change(self) -> str | None:
        """The first edit. It stands even if undone, since cells may have run in between."""
        self._compare(self._begun, self._values(self._assigned))
        return self._change

    def refuse_if_changed(self) -> None:
        if change := self.change():
            raise ParameterChangedError(
                f"{change} since this chapter's record was begun. Run again from the cell that "
                "calls labkit.Chapter. That starts a new record, and keeps the earlier one."
            )

    def _compare(self, before: dict[str, str], now: dict[str, str]) -> None:
        for name, value in now.items():
            if before.get(name, value) != value:
                self._change = self._change or f"{name} has changed from {before[name]} to {value}"

    def _values(self, names: Iterable[str]) -> dict[str, str]:
        values = {name: self._namespace.get(name, ...) for name in sorted(names)}
        return {name: repr(value) for name, value in values.items() if isinstance(value, _PLAIN)}


def _names(code: ast.AST, use: type[ast.expr_context] = ast.Load) -> set[str]:
    return {n.id for n in ast.walk(code) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}
