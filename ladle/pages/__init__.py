"""The HTML pages of `ladle report`. All text that goes into a template is escaped."""

from typing import Any

import jinja2


def render_page(template: str, /, **values: Any) -> bytes:
    loader = jinja2.PackageLoader("ladle.pages", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(**values).encode(errors="replace")
