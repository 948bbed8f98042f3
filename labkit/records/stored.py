"""What the formats share: keys may be added within a format, and a later format is refused."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from labkit.errors import UsageError

Row = dict[str, Any]
Kind = TypeVar("Kind")


class NewerFormatError(UsageError):
    """A later release wrote the file, in a format that this one would misread."""


def require_format(stored: Row, newest: int, file: object) -> Row:
    if stored["format"] > newest:
        raise NewerFormatError(
            f"{file} is in format {stored['format']}, and this labkit reads format {newest}. "
            "Update labkit to read it."
        )
    return stored


@contextmanager
def reading(path: Path, newest: int, complaint: str, *also: type[Exception]) -> Iterator[Row]:
    """The file's JSON. What bad content raises in the block, or `also`, gets the `complaint`."""
    faults: tuple[type[Exception], ...] = (ValueError, TypeError, KeyError, AttributeError, *also)
    try:
        yield require_format(json.loads(path.read_bytes()), newest, path)
    except NewerFormatError:
        raise
    except faults as error:
        raise UsageError(f"{path} {complaint} ({error})") from error


def from_known_keys(kind: Callable[..., Kind], stored: Mapping[str, Any]) -> Kind:
    return kind(**{key: stored[key] for key in inspect.signature(kind).parameters if key in stored})
