"""The one way from data to HTML, so that everything is escaped."""

import math
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..monitor.findings import start_of
from ..monitor.text import printable
from .heatmap import SHADE_EDGES

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def asset(name: str) -> Markup:
    """One of our own style sheets or scripts, to be inlined as it is."""
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


def number(value: object) -> str:
    """Three significant digits, and a dash for what was not measured."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return "–"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def shorten(value: object, limit: int = 1500) -> str:
    """Cut the middle out of a long text: a prompt's question and a completion's answer are at the end."""
    text = str(value)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-(limit // 2) :]}"


def sentence(value: object) -> str:
    text = shorten(value)
    return text[:1].upper() + text[1:]


def _finalize(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, sentence=sentence, shorten=shorten)
    environment.globals.update(asset=asset, shade_edges=SHADE_EDGES, start_of=start_of)
    return environment
