"""Render a report as one self-contained HTML page, with no JavaScript."""

from __future__ import annotations

import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from outpace.utils.format import duration, rate, short_paths


def render(template: str, **values: Any) -> str:
    """Render a template that extends `tools/report/page.html`. Its path is within the package."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("outpace", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "rate": rate}
    templates.filters |= {"short_paths": short_paths, "percent": "{:.0%}".format}
    templates.filters["with_code"] = _with_code
    return templates.get_template(template).render(**values)


def _with_code(text: str) -> Markup:
    """Show what is between backticks as code. The text is escaped first."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
