"""labkit init."""

import os
import shlex
import shutil
from pathlib import Path

import click

from labkit.cli import PATH
from labkit.errors import UsageError
from labkit.files import SHIPPED, replacing
from labkit.machine.installation import program

# data/ comes last: until published.json is there, the folder is not taken for a workbook.
_PARTS = ("notebooks", "plugin", "docs", "data")


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
def init(folder: Path) -> None:
    """Lay out a workbook to edit: the notebooks, their data, the plugin and the manual."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder.")
    names, missing = _shipped_files(), []
    for name in names:
        target = folder / name
        if not os.path.lexists(target):
            missing.append(name)
        elif not target.is_file() or target.read_bytes() != (SHIPPED / name).read_bytes():
            raise UsageError(
                f"{target} differs from labkit's, and init never overwrites. Nothing was "
                "written. Give a new folder."
            )
    for name in missing:
        with replacing(folder / name) as scratch:
            shutil.copyfile(SHIPPED / name, scratch)
    click.echo(f"Wrote {len(missing)} of {len(names)} files. Inside the folder, labkit uses these:")
    click.echo(f"  cd {shlex.quote(str(folder))} && {program(folder)} open")


def _shipped_files() -> list[Path]:
    """Less a checkout's litter: Jupyter's checkpoints, and what CMake has built."""
    paths = (path for part in _PARTS for path in sorted((SHIPPED / part).rglob("*")))
    names = (path.relative_to(SHIPPED) for path in paths if path.is_file())
    return [name for name in names if not {".ipynb_checkpoints", "build"} & set(name.parts)]
