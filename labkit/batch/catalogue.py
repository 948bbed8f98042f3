"""The chapters that exist, and the parameters that each one takes."""

import ast
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from labkit.errors import UsageError, summary
from labkit.records.chapter import CHAPTER_NAME

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Notebook:
    path: Path
    defaults: dict[str, Any]
    code: list[str]

    @property
    def name(self) -> str:
        return self.path.stem


def select_chapters(folder: Path, asked: Sequence[str]) -> list[Notebook]:
    """The chapters named by number, name or both, in the workbook's order; all if none is."""
    paths = sorted(path for path in folder.glob("*.ipynb") if CHAPTER_NAME.fullmatch(path.stem))
    if not paths:
        raise UsageError(f"{folder} holds no chapters (notebooks named like 02_tinyblock.ipynb)")
    chosen = set() if asked else set(paths)
    for word in asked:
        wanted = Path(word).name.removesuffix(".ipynb").zfill(2)
        matches = [path for path in paths if wanted in (path.stem, *path.stem.split("_", 1))]
        if not matches:
            names = ", ".join(path.stem for path in paths)
            raise UsageError(f"there is no chapter {word!r}. The chapters are: {names}")
        chosen.update(matches)
    return [_read(path) for path in sorted(chosen)]


def assign_parameters(
    chapters: Sequence[Notebook], given: Sequence[tuple[str, str]], *, quick: bool = False
) -> dict[str, dict[str, Any]]:
    """For each chapter, the given parameters that it takes, in the type of its defaults."""
    assigned: dict[str, dict[str, Any]] = {
        c.name: {"quick": True} if quick and "quick" in c.defaults else {} for c in chapters
    }
    for name, text in given:
        takers = [chapter for chapter in chapters if name in chapter.defaults]
        if not takers:
            valid = "; ".join(f"{c.name}: {', '.join(c.defaults) or 'none'}" for c in chapters)
            raise UsageError(f"there is no parameter {name!r}. The parameters are, for {valid}")
        for chapter in takers:
            assigned[chapter.name][name] = _parse(name, text, chapter.defaults[name])
    return assigned


def _parse(name: str, text: str, default: Any) -> Any:
    if default is None or isinstance(default, str):
        return text
    try:
        if isinstance(default, bool):
            return _TRUTH[text.lower()]
        value = type(default)(text if isinstance(default, int | float) else ast.literal_eval(text))
        if not isinstance(value, float) or math.isfinite(value):
            return value
    except (KeyError, ValueError, TypeError, SyntaxError):
        pass
    raise UsageError(f"parameter {name} takes a value like {default!r}, not {text!r}")


def read_notebook(path: Path) -> nbformat.NotebookNode:
    content = path.read_bytes()
    return nbformat.reads(content.decode(json.detect_encoding(content)), as_version=4)


def _read(path: Path) -> Notebook:
    """The defaults are the assignments in the cell tagged "parameters", which is not run."""
    try:
        cells = read_notebook(path).cells
        tagged = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
        defaults = {}
        for statement in ast.parse("\n".join(tagged)).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    defaults[name] = ast.literal_eval(value) if value else None
    except Exception as error:
        raise UsageError(
            f"{path.name} is not a notebook with plain values as parameters: {summary(error)}"
        ) from error
    return Notebook(path, defaults, [cell.source for cell in cells if cell.cell_type == "code"])
