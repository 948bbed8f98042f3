"""Reading run folders, whoever wrote them. One bad record does not cost the others."""

import json
import warnings
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import pandas as pd

from labkit.errors import UsageError
from labkit.files import SHIPPED, StrPath
from labkit.records.chapter import CHAPTER_NAME, FORMAT, INTERRUPTED, UNFINISHED, Record, by_number
from labkit.records.check_rows import unrecorded_checks
from labkit.records.environment import differences, facts, flatten
from labkit.records.journal import JOURNAL_FILE
from labkit.records.measurements import labels_of
from labkit.records.stored import from_known_keys, require_format

LARGEST_FILE_MB = 64
_OF_THE_RECORD = ["run", "board", "gpu", "tensorrt", "chapter", "status"]
_COLUMNS = [*_OF_THE_RECORD, "name", "value", "unit", "reason"]


@dataclass(frozen=True)
class Run:
    """`unreadable` says, for each chapter whose record cannot be used, why not."""

    folder: Path
    records: dict[str, Record]
    unreadable: dict[str, str]
    never_reached: list[str]

    @property
    def chapters(self) -> list[str]:
        return sorted([*self.records, *self.unreadable, *self.never_reached], key=by_number)

    @property
    def environment(self) -> dict[str, Any]:
        return next((record.environment for record in self.records.values()), {})

    @property
    def board(self) -> str:
        return self.environment.get("board", "unknown board")

    @property
    def started(self) -> str:
        first = min(filter(None, (r.started_at for r in self.records.values())), default="")
        return f"{first[:10]} {first[11:16]} UTC" if first.endswith("+00:00") else first

    def status(self, chapter: str) -> str:
        """The record's status, or else "unfinished", "unreadable" or "absent"."""
        if record := self.records.get(chapter):
            return "unfinished" if record.error in (UNFINISHED, INTERRUPTED) else record.status
        if chapter in self.never_reached:
            return "unfinished"
        return "unreadable" if chapter in self.unreadable else "absent"

    def notices(self) -> list[str]:
        """What a reader must know before trusting the run as a whole."""
        found = list(self.unreadable.values())
        for chapter, record in self.records.items():
            if self.status(chapter) == "unfinished":
                found.append(f"{chapter} is unfinished ({record.error}), so figures are missing.")
            if changed := differences([flatten(self.environment), flatten(record.environment)]):
                found.append(f"{chapter} ran on another stack: it differs in {', '.join(changed)}.")
        if self.never_reached:
            found.append(f"The run stopped before it reached {', '.join(self.never_reached)}.")
        return found


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    paths = [path for path in folder.glob("*.json") if CHAPTER_NAME.fullmatch(path.stem)]
    paths.sort(key=lambda path: by_number(path.stem))
    if not paths:
        raise UsageError(f"{folder} holds no chapter records. Give a folder that labkit run wrote.")
    never_reached = _planned(folder) - {path.stem for path in paths}
    run = Run(folder, {}, {}, sorted(never_reached, key=by_number))
    for path in paths:
        try:
            run.records[path.stem] = _record(path)
        except UsageError as error:
            run.unreadable[path.stem] = str(error)
        except (ValueError, RecursionError) as error:
            cause = shorten(str(error), 160, placeholder=" …")
            run.unreadable[path.stem] = f"{path.name} is damaged, or is not a record ({cause})."
    return run


def read_runs(*folders: StrPath) -> list[Run]:
    """Raise if there is nothing at all to show."""
    if not folders:
        raise UsageError("give at least one folder that labkit run wrote")
    runs = [read_run(Path(folder).expanduser()) for folder in folders]
    if not any(run.records for run in runs):
        raise UsageError(f"no record in {runs[0].folder} can be read: {runs[0].notices()[0]}")
    return runs


def load_runs(*folders: StrPath) -> pd.DataFrame:
    """Every measurement of these run folders as a row, with a column for each label.

    A record that is damaged, unfinished or in a newer format is named in a warning.
    """
    rows = []
    for run in read_runs(*folders):
        for notice in run.notices():
            warnings.warn(f"{run.folder}: {notice}", stacklevel=2)
        for chapter, record in run.records.items():
            stack, board = facts(record.environment), record.environment.get("board")
            gpu = flatten(record.environment).get("gpu.name")
            shared = (str(run.folder), board, gpu, stack["TensorRT"], chapter, record.status)
            for row in record.measurements:
                own = (row["name"], row["value"], row["unit"], row.get("reason"))
                labels = {
                    f"label_{k}" if k in _COLUMNS else k: v for k, v in labels_of(row).items()
                }
                rows.append(dict(zip(_COLUMNS, shared + own, strict=True)) | labels)
    return pd.DataFrame(rows, columns=None if rows else _COLUMNS).astype({"value": float})


def read_inside(folder: Path, name: str) -> bytes:
    """A run may come from someone else, so no name or link in it may lead out of its folder."""
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            fault = "leads out of the run's folder, so it is not read"
        elif not path.is_file():
            fault = "is not in the run's folder"
        elif path.stat().st_size > LARGEST_FILE_MB * 1e6:
            fault = f"is over {LARGEST_FILE_MB} MB, so it is not read"
        else:
            return path.read_bytes()
    except (OSError, RuntimeError, ValueError) as error:  # Also a loop of links, or a NUL.
        fault = f"cannot be read ({getattr(error, 'strerror', None) or 'not a usable name'})"
    raise UsageError(f"{name} {fault}.")


def _planned(folder: Path) -> set[str]:
    """The chapters in the journal that labkit run keeps. A run need not come with one."""
    try:
        planned = json.loads(read_inside(folder, JOURNAL_FILE))["chapters"]
        return set(filter(CHAPTER_NAME.fullmatch, planned))
    except (ValueError, LookupError, TypeError, RecursionError):
        return set()


def _record(path: Path) -> Record:
    stored = json.loads(read_inside(path.parent, path.name), parse_constant=_refuse)
    if isinstance(stored, dict) and isinstance(stored.get("format"), int):
        require_format(stored, FORMAT, path.name)
    for fault in _validator().iter_errors(stored):
        if "then" not in fault.schema_path:  # A null without its reason can still be shown.
            raise ValueError(f"at {fault.json_path}, {fault.message}")
    if stored["chapter"] != path.stem:
        raise ValueError(f"it says that it is of {stored['chapter']}")
    for claim in stored["claims"]:
        claim["reason"] = claim["reason"] or ""
        claim.setdefault("source", {"title": "No source", "hardware": "no hardware named"})
    stored.setdefault("error", None)
    if not stored.get("checks"):
        checks = unrecorded_checks(stored, partial(read_inside, path.parent))
        if checks and _validator().is_valid(stored | {"measurements": [], "checks": checks}):
            stored["checks"] = checks
    return from_known_keys(Record, stored)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


@cache
def _validator() -> Any:
    """Of the shipped schema: a workbook's copy may be from an earlier release."""
    schema = json.loads((SHIPPED / "data" / "record.schema.json").read_bytes())
    return jsonschema.Draft202012Validator(schema)
