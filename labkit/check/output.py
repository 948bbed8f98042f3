"""The folder that a check writes. It replaces an earlier check's files, and no one else's."""

import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from labkit.check.reproduce import INPUTS, Recipe
from labkit.check.workdir import Feeds
from labkit.errors import UsageError
from labkit.files import own_folder, strict_json
from labkit.graph.model_file import save_whole
from labkit.records.bundle import BUNDLE, MANIFEST, write_arrays
from labkit.records.check import CheckResult
from labkit.records.environment import facts
from labkit.report.pages import render

GRAPHS = REPAIRED, EXPORTED, QUANTIZED = "repaired.onnx", "exported.onnx", "quantized.onnx"
_DRAFT = ".check.partial"
_NAMES = ("report.html", INPUTS, BUNDLE, *GRAPHS, *(f"{name}.data" for name in GRAPHS))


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
    try:
        ours = {"check.json", *CheckResult.load(folder).files}
    except UsageError:
        ours = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / BUNDLE / MANIFEST).read_bytes())["files"]
        ours |= {f"{BUNDLE}/{name}" for name in (MANIFEST, "__pycache__", *listed)}
    for path in (*(folder / name for name in ("check.json", *_NAMES)), *folder.glob(f"{BUNDLE}/*")):
        in_use = path.exists() and any(map(path.samefile, users_files))
        if in_use or (os.path.lexists(path) and str(path.relative_to(folder)) not in ours):
            raise UsageError(f"the check would overwrite {path}. Give another --out.")


def write_results(
    result: CheckResult,
    feeds: Feeds,
    graphs: dict[str, ir.Model],
    recipe: Recipe | None,
    write_bundle: Callable[[Path], None] | None,
) -> None:
    """Every file is complete before any takes its place."""
    folder = result.folder
    with own_folder(folder), ExitStack() as cleanup:
        shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)  # From one that was killed.
        draft.mkdir()
        cleanup.callback(shutil.rmtree, draft)
        for name, graph in graphs.items():
            save_whole(graph, draft / name)
        write_arrays(draft / INPUTS, feeds)
        if write_bundle:
            write_bundle(draft / BUNDLE)
        result.files = sorted(["report.html", *(path.name for path in draft.iterdir())])
        shown = replace(result, usage=recipe.script(folder, inside=True) if recipe else None)
        page = render("check.html.j2", check=shown, facts=facts(result.environment))
        for name, text in (("report.html", page), ("check.json", strict_json(result.as_dict()))):
            (draft / name).write_text(text, "utf-8", "backslashreplace")
        if os.path.lexists(folder / BUNDLE):
            (folder / BUNDLE).replace(draft / "earlier")
        for name in set(_NAMES) - set(result.files):
            (folder / name).unlink(missing_ok=True)
        for name in (*result.files, "check.json"):
            (draft / name).replace(folder / name)
