"""The folder that a check writes. It replaces an earlier check's files, and no one else's."""

import os
import shutil
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from labkit.check.reproduce import INPUTS, Recipe
from labkit.check.workdir import Feeds
from labkit.errors import UsageError
from labkit.files import own_folder, strict_json
from labkit.graph.model_file import INLINE_LIMIT, save_model, weight_bytes, with_weights_inside
from labkit.records.check import CheckResult
from labkit.records.environment import facts
from labkit.report.pages import render

REPAIRED, EXPORTED = "repaired.onnx", "exported.onnx"
_DRAFT = ".check.partial"
_NAMES = ("report.html", INPUTS, REPAIRED, f"{REPAIRED}.data", EXPORTED, f"{EXPORTED}.data")


def require_free(folder: Path, users_files: Collection[Path]) -> None:
    """Refuse a folder in which the check would replace a file that an earlier one did not write."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"{nearest} is not a folder that can be written to. Give another --out.")
    try:
        ours = {"check.json", *CheckResult.load(folder).files}
    except UsageError:
        ours = set()
    for path in (folder / name for name in ("check.json", *_NAMES)):
        in_use = path.exists() and any(map(path.samefile, users_files))
        if in_use or (os.path.lexists(path) and path.name not in ours):
            raise UsageError(f"the check would overwrite {path}. Give another --out.")


def write_results(
    result: CheckResult, feeds: Feeds, graphs: dict[str, ir.Model], recipe: Recipe | None
) -> None:
    """Every file is complete before any takes its place."""
    folder = result.folder
    with own_folder(folder), ExitStack() as cleanup:
        shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)  # From one that was killed.
        draft.mkdir()
        cleanup.callback(shutil.rmtree, draft)
        for name, graph in graphs.items():
            if weight_bytes(graph) <= INLINE_LIMIT:  # One file is easier to hand on.
                graph = with_weights_inside(graph)
            save_model(graph, draft / name)
        with zipfile.ZipFile(draft / INPUTS, "w") as archive:  # np.savez has names of its own.
            for name, array in feeds.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
        result.files = sorted(["report.html", *(path.name for path in draft.iterdir())])
        shown = replace(result, usage=recipe.script(folder, inside=True) if recipe else None)
        page = render("check.html.j2", check=shown, facts=facts(result.environment))
        for name, text in (("report.html", page), ("check.json", strict_json(result.as_dict()))):
            (draft / name).write_text(text, "utf-8", "backslashreplace")
        for name in set(_NAMES) - set(result.files):
            (folder / name).unlink(missing_ok=True)
        for name in (*result.files, "check.json"):
            (draft / name).replace(folder / name)
