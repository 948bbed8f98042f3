"""How a check, and a table without rows, are shown in a notebook."""

import html
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from IPython.core.getipython import get_ipython

from labkit.records.check_rows import as_lines
from labkit.records.stored import Row
from labkit.report.pages import CHECK_METADATA, EMPTY_TABLE, link, render


@dataclass(frozen=True)
class ShownCheck:
    """`index` is the row's place in the record. `home` is the notebook's folder, if it is known."""

    row: Row
    index: int
    page: Path
    home: Path | None

    def __repr__(self) -> str:
        return "\n".join([*as_lines(self.row), f"Page: {self.page}"])

    def _repr_mimebundle_(self, **_: object) -> tuple[Row, Row]:
        # A kernel starts in its notebook's folder, which is where JupyterLab's links lead from.
        home = self.home or Path(getattr(get_ipython(), "starting_dir", "."))
        markup = render("check_in_notebook.html.j2", check=self.row, page=link(self.page, home))
        return {"text/html": markup}, {CHECK_METADATA: self.index}


def set_up_tables() -> None:
    """No cell is cut short, and a table without rows reads as its `attrs["empty"]`."""
    pd.set_option("display.max_colwidth", None)
    if formatters := getattr(get_ipython(), "display_formatter", None):
        formatters.mimebundle_formatter.for_type(pd.DataFrame, _sentence_if_empty)


def _sentence_if_empty(table: pd.DataFrame) -> Row | None:
    sentence = table.attrs.get("empty", EMPTY_TABLE)
    shown = {"text/plain": sentence, "text/html": f"<p>{html.escape(sentence)}</p>"}
    return None if len(table) else shown
