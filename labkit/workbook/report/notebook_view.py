"""An executed notebook as HTML that is safe to open."""

import base64
import html
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import mistune
import nh3
from latex2mathml.converter import convert
from markupsafe import Markup
from PIL import Image
from rich.text import Text

from labkit.base.records.chapter import Record
from labkit.base.records.stored import Row, inside
from labkit.errors import UsageError, summary
from labkit.workbook.report.pages import CHECK_METADATA

_MATHML = (
    "math mrow mi mn mo mtext mspace mstyle mfrac msqrt mroot msub msup msubsup munder mover "
    "munderover mtable mtr mtd mpadded mphantom"
)
_TAGS = {*nh3.ALLOWED_TAGS, *_MATHML.split()} - {"img", "area", "map", "header"}
_ATTRIBUTES = nh3.ALLOWED_ATTRIBUTES | {"math": {"display"}, "mi": {"mathvariant"}}
_MOST_LINES = 200
_STEP = re.compile(r"""\s*%+step +(?P<need>torch|tensorrt|gpu) +(["'])(?P<name>.*?)\2""")
_NEEDS = {"torch": "torch", "tensorrt": "TensorRT", "gpu": "a GPU"}


@dataclass(frozen=True)
class Block:
    """`kind` is prose, code, stdout, stderr, traceback, image, notice, or check with its place."""

    kind: str
    content: str
    description: str = ""
    width: int | None = None


class _Renderer(mistune.HTMLRenderer):
    def heading(self, text: str, level: int, **attrs: Any) -> str:
        return super().heading(text, min(level + 2, 6))  # Under the report's own.

    def image(self, text: str, url: str, title: str | None = None) -> str:
        return f"<em>[An image that is not part of the run: {text or 'no description'}]</em>"

    def inline_math(self, text: str, display: str = "inline") -> str:
        try:
            return convert(text, display=display)  # Browsers draw MathML by themselves.
        except Exception:  # The converter's errors have no common base.
            return f"<code>{html.escape(text)}</code>"

    def block_math(self, text: str) -> str:
        return self.inline_math(text, "block")


_markdown = mistune.create_markdown(renderer=_Renderer(escape=False), plugins=["table", "math"])


def chapter_blocks(folder: Path, record: Record) -> list[Block]:
    """Checks and plots that the notebook does not show follow it, even if it is damaged."""
    name, blocks = f"{record.chapter}.ipynb", []
    try:
        if os.path.lexists(folder / name):
            cells = json.loads(inside(folder, name).read_bytes())["cells"]
            blocks = [block for cell in cells for block in _cell(cell) if block.content.strip()]
    except (UsageError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as why:
        blocks = [Block("notice", f"{name} is damaged or unreadable ({summary(why)}).")]
    stored = [Block("check", str(index)) for index in range(len(record.checks))]
    stored += [_plot(folder, plot) for plot in record.plots]
    unshown = {(block.kind, block.content): block for block in stored}
    known, shown = set(unshown), []
    for block in blocks:
        if (block.kind, block.content) in unshown:  # The record's own has the description.
            shown.append(unshown.pop((block.kind, block.content)))
        elif (block.kind, block.content) not in known and block.kind != "check":
            shown.append(block)
    return [*shown, *unshown.values()]


def _plot(folder: Path, plot: Row) -> Block:
    try:
        return _image(inside(folder, plot["file"]).read_bytes(), plot["description"], plot["file"])
    except UsageError as error:
        return Block("notice", f"A plot is missing: {error}")


def _image(data: bytes, description: str, name: str) -> Block:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]) as image:
            image.verify()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return Block("notice", f"{name} is damaged, or is not a PNG or a JPEG.")
    address = f"data:{image.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"
    return Block("image", address, description or "A plot without a description.", image.width)


def _cell(cell: Row) -> Iterator[Block]:
    source = "".join(cell["source"])
    if "papermill-error-cell-tag" in cell.get("metadata", {}).get("tags", []):
        return  # The report says itself where a chapter failed.
    if cell["cell_type"] == "markdown":
        yield _prose(_markdown(source))
    elif cell["cell_type"] == "code":
        ran = cell.get("execution_count") is not None or cell["outputs"]
        step = _STEP.match(source)
        name = f"Code: {step['name']} (needs {_NEEDS[step['need']]})" if step else "Code"
        yield Block("code", source, name if ran else "Code that was not run")
        # A kernel sends a stream in pieces, as it is flushed.
        for stream, outputs in groupby(cell["outputs"], lambda output: output.get("name")):
            if stream:
                text = _plain("".join("".join(piece["text"]) for piece in outputs))
                yield Block("stdout" if stream == "stdout" else "stderr", text)
            else:
                yield from map(_output, outputs)


def _output(output: Row) -> Block:
    if output["output_type"] == "error":
        return Block("traceback", _plain("\n".join(output["traceback"]) or output["evalue"]))
    if CHECK_METADATA in output.get("metadata", {}):  # Drawn anew, with a link that works.
        return Block("check", str(output["metadata"][CHECK_METADATA]))
    match output["data"]:
        case {"image/png": data} | {"image/jpeg": data}:
            return _image(base64.b64decode("".join(data)), "", "An image")
        case {"text/html": markup} if _prose("".join(markup)).content.strip():
            return _prose("".join(markup))
        case {"text/markdown": text} | {"text/latex": text}:
            return _prose(_markdown("".join(text)))
    return Block("stdout", _plain("".join(output["data"].get("text/plain", ""))))


def _prose(markup: object) -> Block:
    """The report travels alone, so a relative link would lead nowhere."""
    safe = nh3.clean(
        str(markup), _TAGS, None, _ATTRIBUTES, url_schemes={"http", "https"}, url_relative="deny"
    )
    return Block("prose", Markup(safe))


def _plain(text: str) -> str:
    """As a terminal would leave it, and without the middle if it is very long."""
    lines = text.rstrip().split("\n")
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"… {len(lines) - _MOST_LINES} more lines are in the notebook …"]
    return "\n".join(Text.from_ansi(line.rstrip("\r").split("\r")[-1]).plain for line in lines)
