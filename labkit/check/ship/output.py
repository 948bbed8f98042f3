"""The folder that a check writes. It replaces an earlier check's files, and no one else's."""

import json
import os
import shlex
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnx_ir as ir

from labkit.base.files import own_folder, strict_json
from labkit.base.progress import announce
from labkit.base.records.bundle import BUNDLE, ENCODER, MANIFEST, write_arrays
from labkit.base.records.check import CheckResult
from labkit.base.records.environment import facts
from labkit.base.redaction import hide
from labkit.check.problem.workdir import Feeds
from labkit.errors import UsageError
from labkit.graph.model_file import edit_notes, save_whole
from labkit.workbook.report.pages import render
from labkit.workbook.report.privacy import scrubber

INPUTS = "checked_inputs.npz"
GRAPHS = REPAIRED, EXPORTED, QUANTIZED = "repaired.onnx", "exported.onnx", "quantized.onnx"
KEPT = "last-good"
"""The folder for the latest check that gave a bundle, while later ones give none."""
_DRAFT, _RECORD = ".check.partial", "check.json"
# In the order in which they are moved. The bundle goes last, to a folder that is otherwise whole.
_NAMES = ("report.html", INPUTS, *GRAPHS, *(f"{name}.data" for name in GRAPHS), BUNDLE)
_USAGE = "import labkit\n\nmodel = labkit.load({!r})\noutputs = model.run(model.example())\n"


def command(model: str, options: Mapping[str, Any]) -> str:
    """It begins in the current folder, where a module and the files that it reads were sought."""
    here = Path.cwd()
    words = []
    for name, given in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(given, Mapping):
            given = [f"{output}={value}" if output else value for output, value in given.items()]
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, bool):
                words.append(flag if value else f"--no-{name}")
            elif value not in (None, ""):
                words += [flag, _spelled(value, here) if isinstance(value, Path) else str(value)]
    folder = _spelled(here, None)
    folder = f"~/{shlex.quote(folder[2:])}" if folder.startswith("~/") else shlex.quote(folder)
    program = "./lab" if (here / "lab").is_file() else "labkit"
    return f"cd {folder} && {shlex.join([program, 'check', model, *words])}"


def _spelled(path: Path, start: Path | None) -> str:
    """From `start` where that passes through no home folder, since a page leaves those out."""
    path, home = path.parent.resolve() / path.name, Path.home().resolve()
    at_home = path.is_relative_to(home) and home != home.parent
    if start and (not at_home or start.resolve().is_relative_to(home)):
        return os.path.relpath(path, start.resolve())
    return f"~/{path.relative_to(home)}" if at_home else str(path)


def require_free(folder: Path, users_files: Collection[Path]) -> None:
    """Refuse a folder in which the check would replace a file that an earlier one did not write."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"{nearest} is not a folder that can be written to. Give another --out.")
    if inside := [
        f for f in users_files if f.is_dir() and folder.resolve().is_relative_to(f.resolve())
    ]:
        raise UsageError(
            f"{folder} is in {inside[0]}, whose files are samples. Give another --out."
        )
    kept = folder / KEPT
    ours = _written_by_check(folder) | _written_by_check(kept)
    if kept.is_dir() and not kept.is_symlink():
        ours.add(kept)
    at_stake = [folder / name for name in (_RECORD, KEPT, *_NAMES)]
    for pattern in (f"{BUNDLE}/*", f"{KEPT}/*", f"{KEPT}/{BUNDLE}/*"):
        at_stake += folder.glob(pattern)
    for path in at_stake:
        in_use = path.exists() and any(map(path.samefile, users_files))
        if in_use or (os.path.lexists(path) and path not in ours):
            raise UsageError(f"the check would overwrite {path}. Give another --out.")


def _written_by_check(folder: Path) -> set[Path]:
    ours: set[Path] = set()
    with suppress(UsageError):
        ours |= {folder / name for name in (_RECORD, *CheckResult.load(folder).files)}
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / BUNDLE / MANIFEST).read_bytes())["files"]
        ours |= {folder / BUNDLE / name for name in (MANIFEST, "__pycache__", ENCODER, *listed)}
    return ours


def write_results(
    result: CheckResult,
    feeds: Feeds,
    graphs: dict[str, ir.Model],
    write_bundle: Callable[[Path], None] | None,
) -> None:
    """Every file is complete before any takes its place."""
    folder, draft = result.folder, result.folder / _DRAFT
    announce("writing the results")
    with own_folder(folder), ExitStack() as cleanup:
        shutil.rmtree(draft, ignore_errors=True)  # From one that was killed.
        draft.mkdir()
        cleanup.callback(shutil.rmtree, draft)
        for name, graph in graphs.items():
            save_whole(graph, draft / name)
            edit_notes(draft / name, cache(scrubber(paths_only=True)))
        write_arrays(draft / INPUTS, feeds)
        if write_bundle:
            write_bundle(draft / BUNDLE)
            result.usage = _USAGE.format(_spelled(folder / BUNDLE, None))
        elif (folder / BUNDLE).exists() or (folder / KEPT / BUNDLE).exists():
            result.verdict += f" An earlier check's bundle is kept in {KEPT}/{BUNDLE}."
        result.files = sorted(["report.html", *(path.name for path in draft.iterdir())])
        page = render("check.html.j2", check=result, facts=facts(result.environment))
        for name, text in (("report.html", page), (_RECORD, strict_json(hide(result.as_dict())))):
            (draft / name).write_text(text, "utf-8", "backslashreplace")
        try:
            _publish(draft, folder)
        except KeyboardInterrupt:  # Only a few renames are left.
            _publish(draft, folder)
            raise


def _publish(draft: Path, folder: Path) -> None:
    """Wherever this stops, there is still a bundle if there was one, beside its own check.json.

    Called again, it goes on from there.
    """
    if (draft / _RECORD).exists():
        if (folder / BUNDLE).exists():
            _set_aside(folder, draft)
        for name in _NAMES:
            (folder / name).unlink(missing_ok=True)
    for name in (_RECORD, *_NAMES):
        if (draft / name).exists():
            (draft / name).replace(folder / name)
    if (folder / BUNDLE).exists() and (folder / KEPT).exists():
        (folder / KEPT).replace(draft / "superseded")


def _set_aside(folder: Path, draft: Path) -> None:
    kept = folder / KEPT
    if (kept / BUNDLE).exists():  # An older one, which a kill has left.
        kept.replace(draft / "older")
    kept.mkdir(exist_ok=True)
    shutil.copyfile(folder / _RECORD, draft / "copy")
    (draft / "copy").replace(kept / _RECORD)
    for name in _NAMES:
        if (folder / name).exists():
            (folder / name).replace(kept / name)
