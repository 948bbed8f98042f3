"""Which line of a model's code to show for a stack of calls."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

Frame = tuple[str, int | str | None, str]
"""A file, a line's number and its code."""
# The dynamo exporter writes a Python traceback, and the older one "file(line): function".
_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_OLD_FRAME = re.compile(r"^(.+?\.py)\((\d+)\): ()", re.MULTILINE)
_NOT_THE_MODEL = re.compile(r"((-packages|pytorch)[/\\]torch|[/\\]labkit[/\\](check|engine))[/\\]")
_INSTALLED = re.compile(r"-packages[/\\]")


def frames_in(text: str) -> list[Frame]:
    """Of a stack that an exporter has written down, the innermost first."""
    return _FRAME.findall(text)[::-1] or _OLD_FRAME.findall(text)


@cache
def is_framework(file: str) -> bool:
    """This machine's torch may be anywhere. That of a file from elsewhere is known by its path."""
    torch = find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or []
    return bool(_NOT_THE_MODEL.search(file)) or any(map(Path(file).is_relative_to, folders))


def own_line(frames: Sequence[Frame]) -> str | None:
    """The innermost line of the user's own, or else of a library of models. Never torch's."""
    own = [frame for frame in frames if not is_framework(frame[0])]
    if not own:
        return None
    file, line, code = min(own, key=lambda frame: bool(_INSTALLED.search(frame[0])))
    file = "notebook cell" if "ipykernel_" in file else _INSTALLED.split(file)[-1]
    place = f"{file.removeprefix(f'{Path.cwd()}/')}:{line}"
    return f"{place}: {code.strip()}" if code.strip() else place
