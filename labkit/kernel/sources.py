"""Pieces of plugin/src as text, for a chapter to show."""

import re
import textwrap

from labkit.errors import UsageError
from labkit.files import workbook_part


def plugin_source(file: str, *names: str) -> str:
    """These functions or methods of plugin/src/<file>, each with its comment; with none, all."""
    path = workbook_part("plugin") / "src" / file
    if not path.is_file():
        raise UsageError(f"{path} is not a file")
    text, pieces = path.read_text(encoding="utf-8"), []
    for name in names:
        # In clang-format's layout, a body ends on its own line or at a brace with its indentation.
        above = r"(?:^ *(?://|template\b).*\n)*"
        head = rf"^( *)(?=\w)[^=;\n]*[ *&]{re.escape(name)}\([^;{{]*\{{"
        if not (found := re.search(rf"{above}{head}(?:.*\}}$|(?s:.*?)^\1\}})", text, re.MULTILINE)):
            raise UsageError(f"{path} defines no function {name!r}")
        pieces.append(textwrap.dedent(found[0]))
    return "\n\n".join(pieces) or text
