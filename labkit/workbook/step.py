"""`%step gpu "time the engines"`, as a cell's first line, says what the cell needs.

It is a line magic because linters and editors pass over the body of an unknown cell magic. The
cell is compiled as if under an `if`, so its variables, value and tracebacks are those of any cell.
"""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.magic import no_var_expand

from labkit.base.machine.board import NEEDS
from labkit.workbook.session import CellError

if TYPE_CHECKING:
    from labkit.workbook.chapter import Chapter

_USAGE = (
    f'Begin a cell with %step, one of {", ".join(NEEDS)}, and a name: %step gpu "time it". '
    "Keywords follow as in a call, such as: , unless=reason"
)
_AS_PYTHON = "get_ipython().run_line_magic('step',"
_RUNS = "_step_runs"
# What each of Chapter's methods records, and the keywords of theirs that are no labels.
_FIGURES = {
    "race": {"gpu_time": "ms"},
    "record_timings": {"gpu_time": "ms"},
    "record_speedup": {"speedup": "x"},
    "record_comparison": {"nrmse": "", "max_error": "", "cosine": ""},
}
_NO_LABELS = {"reason", "unit", "over", "clock", "plot", "title", "about"}


class StepMagic(ast.NodeTransformer):
    def __init__(self, chapter: "Chapter", shell: Any) -> None:
        self._chapter, self._namespace = chapter, shell.user_ns
        self._body: list[ast.stmt] | None = None
        others = [other for other in shell.ast_transformers if not isinstance(other, StepMagic)]
        shell.ast_transformers = [*others, self]
        shell.register_magic_function(self.step, "line", "step")

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        self._body = None
        match cell.body:
            case [ast.Expr(call), *body] if ast.unparse(call).startswith(_AS_PYTHON):
                self._body = list(body)
            case _:
                return cell
        runs, shown = ast.Name(_RUNS, ast.Load()), []
        if body and isinstance(last := body[-1], ast.Expr):  # It stays last, to be displayed.
            value = ast.IfExp(runs, last.value, ast.Constant(None))
            shown = [ast.copy_location(ast.Expr(value), body.pop())]
        ask = ast.Assign([ast.Name(_RUNS, ast.Store())], call)
        cell.body = [ast.copy_location(ask, call), ast.If(runs, body or [ast.Pass()], []), *shown]
        return ast.fix_missing_locations(cell)

    @no_var_expand
    def step(self, line: str) -> bool:
        """%step NEED "name", unless=REASON, when=CONDITION, measures=..., claims=..., LABEL=..."""
        body, self._body = self._body, None
        needs, _, arguments = line.strip().partition(" ")
        if body is None or needs not in NEEDS:
            raise CellError(f"%step {line} is not a first line with a known need. {_USAGE}")
        try:
            parsed = ast.parse(f"step({arguments})", mode="eval").body
        except SyntaxError:
            raise CellError(f"%step {line} cannot be read. {_USAGE}") from None
        match parsed:
            case ast.Call(_, [ast.Constant(str(name))], keywords):
                given = {str(keyword.arg): keyword.value for keyword in keywords}
            case _:
                raise CellError(f"%step {line} has no name in quotes. {_USAGE}")
        when, unless = given.pop("when", None), given.pop("unless", None)
        if when and not self._value(when):
            print(f"Left out: {name} (when={ast.unparse(when)} is not met).")
            return False
        # `unless` may name a variable that only a cell with the same need has set.
        reason = self._chapter.board.lacks(needs) or (unless and self._value(unless))
        if not reason:
            return True
        if unless and not isinstance(reason, str):
            reason = f"{ast.unparse(unless)} is true"
        labels = {keyword: self._value(node) for keyword, node in given.items()}
        measures, claims = labels.pop("measures", {}), labels.pop("claims", [])
        figures = [(figure, unit, labels) for figure, unit in measures.items()]
        for method, texts, own in self._calls(body):
            if method == "claim" and texts[0]:
                claims = [*claims, texts[0]]
            elif method == "measure" and texts[0]:
                figures.append((texts[0], texts[2] or own.get("unit", ""), labels | _labels(own)))
            for figure, unit in _FIGURES.get(method, {}).items():
                figures.append((figure, unit, labels | _labels(own)))
        self._chapter.skip(name, reason, figures, claims)
        return False

    def _value(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self._namespace)

    def _calls(self, body: list[ast.stmt]) -> Iterator[tuple[str, list[str], dict[str, str]]]:
        """Each call of the chapter's methods, with the arguments that are written-out text."""
        for node in ast.walk(ast.Module(body, [])):
            match node:
                case ast.Call(ast.Attribute(ast.Name(owner), method), arguments, keywords):
                    if isinstance(self._namespace.get(owner), type(self._chapter)):
                        named = {
                            k.arg: _text(k.value) for k in keywords if k.arg and _text(k.value)
                        }
                        yield method, [*map(_text, arguments), "", "", ""], named


def _text(node: ast.expr) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _labels(keywords: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in keywords.items() if name not in _NO_LABELS}
