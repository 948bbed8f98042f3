"""Filling in the HTML templates. Whatever goes into one stays text."""

from pathlib import Path
from typing import Any

import jinja2

from labkit.workbook.record import Row


def render(template: str, **context: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(figure=_figure, labels=_labels)
    return pages.get_template(template).render(**context)


def _figure(value: Any) -> str:
    if value is None:
        return "not measured"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _labels(measurement: Row) -> str:
    fixed = ("name", "value", "unit", "reason")
    return ", ".join(f"{key}: {value}" for key, value in measurement.items() if key not in fixed)
