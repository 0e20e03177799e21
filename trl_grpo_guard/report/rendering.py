"""The one way from data to HTML, so that everything is escaped."""

import math
from functools import cache
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..monitor import storage
from ..monitor.findings import start_of
from ..monitor.text import printable
from .files import keep_off_the_hub
from .heatmap import SHADE_EDGES

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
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


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def save_page(path: Path, page: str) -> Path:
    """Write the page, and return `path`. A file of that name which is no page of ours is renamed, and so kept."""
    run_folder = path.parent.parent
    try:
        # A page quotes prompts, and an `output_dir` gets uploaded.
        if any(any(run_folder.glob(pattern)) for pattern in _SIGNS_OF_AN_OUTPUT_DIR):
            keep_off_the_hub(run_folder)
        if path.is_file() and _OUR_HEADING not in path.read_bytes():
            names = (path.with_suffix(f".yours-{number}.html") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
        storage.write_atomically(path, page.encode())
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror or error}.") from error
    return path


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
