"""The Python that builds the engine that was checked, and the command that repeats the check."""

import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.records.bundle import BUNDLE
from labkit.shapes import Profile

INPUTS = "checked_inputs.npz"


@dataclass(frozen=True)
class Recipe:
    """What build_engine is given. Without `onnx`, only the bundle can run the model."""

    onnx: Path | None
    precision: str = "fp32"
    keep: Collection[str] = ()
    profile: Profile = field(default_factory=dict)

    def script(self, folder: Path, *, inside: bool = False) -> str:
        """It runs from anywhere; or, to survive a move of the check's folder, from `inside` it."""
        start = folder if inside else None
        if self.onnx is None:
            return (
                f"import labkit\n\nmodel = labkit.load({_spelled(folder / BUNDLE, start)!r})\n"
                "outputs = model.run(model.example())\n"
            )
        lines = [f"{_spelled(path, start)!r}," for path in (self.onnx, folder / "model.plan")]
        lines += [f"precision={self.precision!r},"] if self.precision != "fp32" else []
        if self.keep:
            lines += ["keep_fp32=[", *(f"    {name!r}," for name in sorted(self.keep)), "],"]
        if self.profile:
            shapes = {n: x if len(set(x)) > 1 else x[0] for n, x in self.profile.items()}
            lines += ["profiles={", *(f"    {n!r}: {shape}," for n, shape in shapes.items()), "},"]
        listed, inputs = (
            "".join(f"    {line}\n" for line in lines),
            _spelled(folder / INPUTS, start),
        )
        home = inputs.startswith("~")
        return (
            ("from os.path import expanduser\n\n" * home + "import numpy as np\nimport labkit\n\n")
            + f"engine = labkit.build_engine(\n{listed})\n"
            + f"inputs = dict(np.load({f'expanduser({inputs!r})' if home else repr(inputs)}))\n"
            + "outputs = labkit.Runner(engine).run(inputs, convert=True)\n"
        )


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
