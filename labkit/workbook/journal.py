"""What a run folder remembers so that it can be resumed, and never as another experiment.

All that could hold a path or a name is stored as a digest, because the folder gets shared.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from labkit.board import Board
from labkit.errors import UsageError
from labkit.files import ROOT, partial_files, sha256, strict_json, workbook_part, write_text
from labkit.workbook.catalogue import Notebook
from labkit.workbook.record import JOURNAL_FILE, Record, Row

FORMAT = 1
_WAY_OUT = "Resume it as it was begun, or give --out a new folder."


@dataclass
class Entry:
    """`parameters` has all that the chapter takes, with None for one that was left as it is."""

    code: str
    parameters: Row
    finished: bool = False

    @classmethod
    def of(cls, chapter: Notebook, given: Row) -> "Entry":
        marks = {name: _mark(given[name]) if name in given else None for name in chapter.defaults}
        return cls(_digest(chapter.code), marks)


@dataclass
class Journal:
    folder: Path
    setting: dict[str, str] = field(default_factory=dict)
    chapters: dict[str, Entry] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        """That of an earlier run, or a blank one for an empty folder. It writes nothing."""
        path = folder / JOURNAL_FILE
        if not path.exists():
            leftovers = partial_files(folder)
            if any(entry not in leftovers for entry in folder.iterdir()):
                raise UsageError(
                    f"{folder} holds files but no run to resume, and a run never overwrites. "
                    "Give a new or empty folder."
                )
            return cls(folder)
        try:
            stored = json.loads(path.read_bytes())
            newer = stored["format"] > FORMAT
            if not newer:
                chapters = {name: Entry(**entry) for name, entry in stored["chapters"].items()}
                return cls(folder, dict(stored["setting"]), chapters)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{path} is damaged, so give --out a new folder ({error})") from error
        raise UsageError(f"{path} is in format {stored['format']}. Update labkit to resume it.")

    def finished(self, name: str) -> Record | None:
        """The record of a chapter that passed, in full or in part, and still has all its files."""
        if name not in self.chapters or not self.chapters[name].finished:
            return None
        try:
            record = Record.load(self.folder / f"{name}.json")
        except (UsageError, FileNotFoundError):
            return None
        files = [f"{name}.ipynb", *(plot["file"] for plot in record.plots)]
        whole = record.status != "failed" and all((self.folder / f).exists() for f in files)
        return record if whole else None

    def admit(self, setting: dict[str, str], entries: Mapping[str, Entry]) -> list[str]:
        """Take these chapters into the run or refuse them, and return what the user should know."""
        kept = [name for name in self.chapters if self.finished(name)]
        notes = []
        if difference := next(self._differences(setting, entries, kept), None):
            if kept or not self.chapters.keys() <= entries.keys():
                raise UsageError(f"the run in {self.folder} was begun {difference}. {_WAY_OUT}")
            notes.append(f"This run was begun {difference}. It finished nothing, and starts over.")
            for name in self.chapters:
                self.clear(name)
        elif self.chapters:
            again = [name for name in entries if name not in kept]
            notes.append(
                f"Resuming. Kept: {', '.join(kept) or 'nothing'}. To run: {', '.join(again)}."
                if again
                else "This run has already finished. To measure again, give --out a new folder."
            )
            notes += [
                f"{name} has been edited, and runs as it is now."
                for name in again
                if name in self.chapters and self.chapters[name].code != entries[name].code
            ]
        self.setting = setting
        self.chapters |= {name: entry for name, entry in entries.items() if name not in kept}
        self._save()
        return notes

    def clear(self, name: str) -> None:
        """Remove what an earlier attempt at this chapter left."""
        plots = set(self.folder.glob(f"plots/{name}_*.png"))
        for other in self.chapters:
            if other.startswith(f"{name}_"):
                plots -= set(self.folder.glob(f"plots/{other}_*.png"))
        for path in (self.folder / f"{name}.json", self.folder / f"{name}.ipynb", *plots):
            path.unlink(missing_ok=True)

    def mark_finished(self, name: str) -> None:
        self.chapters[name].finished = True
        self._save()

    def _differences(
        self, setting: dict[str, str], entries: Mapping[str, Entry], kept: Sequence[str]
    ) -> Iterator[str]:
        if changed := [part for part, was in self.setting.items() if setting.get(part) != was]:
            yield f"before a change of {', '.join(changed)}"
        for name, entry in entries.items():
            if name in kept and self.chapters[name].code != entry.code:
                yield f"before the notebook {name} was edited"
            for earlier in self.chapters.values():
                for parameter, was in earlier.parameters.items():
                    if entry.parameters.get(parameter, was) != was:
                        yield _as_begun(parameter, was)

    def _save(self) -> None:
        chapters = {name: asdict(entry) for name, entry in self.chapters.items()}
        stored = {"format": FORMAT, "setting": self.setting, "chapters": chapters}
        write_text(self.folder / JOURNAL_FILE, strict_json(stored))


def describe_setting(board: Board, board_name: str, gpu_uuid: str | None) -> dict[str, str]:
    """All besides its notebook and parameters that a chapter's figures depend on."""
    plugin = workbook_part("plugin")
    parts = {
        "board name": board_name,
        "GPU": (board.gpu, gpu_uuid, board.torch.launched),
        "driver": board.driver.version,
        "Jetson release or power mode": board.jetson,
        "TensorRT": (board.tensorrt.flavour, board.tensorrt.version),
        "torch": board.torch.version,
        "nvcc": board.nvcc,
        "Python": (board.python, board.architecture),
        "packages": board.packages,
        "labkit": sha256(*sorted((ROOT / "labkit").rglob("*.py"))),
        "data/published.json": sha256(workbook_part("data/published.json")),
        "plugin sources": sha256(
            *sorted([*plugin.glob("include/*.h"), *plugin.glob("src/*.[ch]*")])
        ),
    }
    return {name: _digest(part) for name, part in parts.items()}


def _as_begun(parameter: str, was: Any) -> str:
    option = "--quick" if parameter == "quick" else f"-p {parameter}"
    if was is None:
        return f"without {option}"
    if isinstance(was, str):
        return f"with another value or file for {option}"
    return f"with {option}" if (parameter, was) == ("quick", True) else f"with -p {parameter} {was}"


def _mark(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    # The same name may by now lead to another file. os.path takes any text without raising.
    names_file = isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113
    return _digest((value, sha256(Path(value)) if names_file else None))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
