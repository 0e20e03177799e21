"""The one way from data to HTML, so that everything is escaped, and from there to a file."""

import base64
import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..monitor import storage
from ..monitor.snapshot import TokenRow
from ..monitor.text import printable
from .files import keep_off_the_hub

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
_OUR_HEADING = b'<div class="run"><b>GRPO guard</b>'  # Every release's pages have it.
_SIGNS_OF_AN_OUTPUT_DIR = (
    "checkpoint-*",
    "trainer_state.json",
    "training_args.bin",
    "completions",
    "runs/*/*tfevents*",
    f"{storage.GUARD_DIR}/{storage.METRICS_FILE}",
    f"{storage.GUARD_DIR}/{storage.FINDINGS_FILE}",
)
# The heat map has a fixed scale in nats, so that rounding stays pale however small the largest gap is.
_SHADE_EDGES = (0.01, 0.1, 0.5, 2.0)
_HEAT_MAP_TOKENS = 16_000
_RELOADS = ContextVar("reloads", default=False)


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def render_page(template: str, has_charts: bool = True, **context: Any) -> str:
    """Render a template that extends `page.html.jinja`."""
    scripts, policy = _scripts_and_policy() if has_charts else ([], _POLICY)
    built_at = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return render(template, scripts=scripts, policy=policy, built_at=built_at, reloads=_RELOADS.get(), **context)


@contextmanager
def pages_that_reload() -> Iterator[None]:
    """A page that is rendered in this block reloads itself in the browser."""
    token = _RELOADS.set(True)
    try:
        yield
    finally:
        _RELOADS.reset(token)


def save_page(path: Path, page: str) -> Path:
    """Write the page, and return `path`. A file of that name which is no page of ours is renamed, and so kept."""
    # An audit's page lies deeper in the guard's folder.
    run_folder = next((folder.parent for folder in path.parents[:3] if folder.name == storage.GUARD_DIR), None)
    try:
        # A page quotes prompts, and an `output_dir` gets uploaded.
        if run_folder and any(any(run_folder.glob(pattern)) for pattern in _SIGNS_OF_AN_OUTPUT_DIR):
            keep_off_the_hub(run_folder)
        if path.is_file() and _OUR_HEADING not in path.read_bytes():
            names = (path.with_suffix(f".yours-{number}.html") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
        storage.write_atomically(path, page.encode())
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror or error}.") from error
    return path


def _asset(name: str) -> Markup:
    """One of our own style sheets or scripts, to be inlined as it is."""
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


@cache
def _scripts_and_policy() -> tuple[list[Markup], str]:
    """The policy lets these scripts run, and nothing else run or load."""
    plotly = Markup((files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"))
    scripts = [plotly, _asset("report.js"), _asset("rollouts.js")]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts)
    return scripts, f"{_POLICY}; script-src {hashes}"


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


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def heat_rows(rows: Sequence[TokenRow]) -> list[dict[str, Any]]:
    """Colour completions by trainer / sampler. The rows share one budget of tokens."""
    drawn = []
    for row in rows:
        limit = max(_HEAT_MAP_TOKENS // len(rows), 1)
        tokens = list(zip(row.tokens, row.log_ratios, row.trained, strict=False))
        gaps = [abs(ratio) for _, ratio, trained in tokens if trained and ratio is not None and math.isfinite(ratio)]
        cells = [(text, *_shade(ratio, trained)) for text, ratio, trained in tokens[:limit]]
        drawn.append(
            {
                "prompt": row.prompt,
                "cells": cells,
                "trained": sum(row.trained),
                "masked": len(tokens) - sum(row.trained),
                "mean_gap": sum(gaps) / len(gaps) if gaps else None,
                "left_out": len(tokens) - len(cells),
            }
        )
    return drawn


def _shade(log_ratio: float | None, trained: bool) -> tuple[str, str]:
    if not trained:
        return "masked", "outside the loss"
    if log_ratio is None or not math.isfinite(log_ratio):
        return "unmeasured", "not measured"
    depth = bisect_right(_SHADE_EDGES, abs(log_ratio))
    shade = f"{'up' if log_ratio > 0 else 'down'}{depth}" if depth else "even"
    return shade, f"log ratio {log_ratio:+.3g}"


def _finalize(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_finalize,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, sentence=sentence, shorten=shorten)
    environment.globals.update(asset=_asset, shade_edges=_SHADE_EDGES)
    return environment
