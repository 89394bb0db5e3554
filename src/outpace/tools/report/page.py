"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

from typing import Any

import jinja2

from outpace.utils.format import duration, rate, short_paths


def render(template: str, **values: Any) -> str:
    """`template` is a path from the package's folder. It extends `tools/report/page.html`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("outpace", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "rate": rate}
    templates.filters |= {"short_paths": short_paths, "percent": "{:.0%}".format}
    return templates.get_template(template).render(**values)
