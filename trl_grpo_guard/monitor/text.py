"""Users' and models' text: it acts as nothing but text, and what is private can be taken out of it."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from html import escape

# Control characters drive a terminal, and direction marks reorder what is shown around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PRIVATE = re.compile("«([^»]*)»?")  # A sentence may have been cut short inside the marks.
# Each is imported only where it is used.
_TRACKERS_THAT_CAPTURE = ("aim", "clearml", "comet_ml", "neptune", "neptune_scale", "swanlab")
_CELL = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'


def private(value: str) -> str:
    """Mark a value of the dataset within a sentence, so that `redacted` can take it out of whatever quotes that."""
    if re.fullmatch(r"row \d+|‹[0-9a-f]{6}›", value):  # A row's number and a digest give nothing away.
        return value
    return "«" + value.replace("»", "\\xbb") + "»"


def redacted(text: str) -> str:
    """Replace each marked value by a short digest, which is the same on every rank and after a restart."""

    def digest(match: re.Match[str]) -> str:
        return f"‹{hashlib.blake2b(match[1].encode(errors='replace'), digest_size=3).hexdigest()}›"

    return _PRIVATE.sub(digest, text)


def as_typed(rate: float, digits: int = 1) -> str:
    """A learning rate as people write it, such as `3e-5`."""
    mantissa, exponent = f"{rate:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def for_chat(text: str) -> str:
    """Alerts are relayed to Slack and by mail, where `<...>` is a link, a mention or a tag."""
    return re.sub(r"<(?=\S)", "< ", printable(text))


def printable(text: str) -> str:
    """Return `text` with each control character written out as its escape."""
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def html_table(columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    """For a notebook, where an object shows itself through `_repr_html_`."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_CELL}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    above = f'<p style="white-space: pre-wrap"><b>{_escaped(caption)}</b></p>' if caption else ""
    body = "".join(line("td", row) for row in rows)
    # The classes keep Jupyter from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{above}<table>{line("th", columns)}{body}</table></div>'


def _escaped(value: object) -> str:
    return escape(printable(str(value)))


@contextmanager
def ignoring_broken_stderr() -> Iterator[None]:
    """It may be closed, missing, on a full disk, or a pipe whose reader has left."""
    try:
        yield
    except BrokenPipeError:
        # What stays in its buffer would fail again as Python exits, and make the exit code 120.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        pass


def is_console_captured() -> bool:
    """Whether a tracker may be uploading what this process prints, as W&B does by default."""
    has_wandb = getattr(sys.modules.get("wandb"), "run", None) is not None or "WANDB_SERVICE" in os.environ
    return has_wandb or any(name in sys.modules for name in _TRACKERS_THAT_CAPTURE)


def quoted(value: object, limit: int = 100) -> str:
    """The start of a value's `repr`, for an error's message. A tracker that captures the console gets a digest."""
    text = repr(value)[:limit]
    return redacted(private(text)) if is_console_captured() else text


def warn(logger: logging.Logger, message: str) -> None:
    """Log a warning, without its marked values where a tracker would get it."""
    message = printable(message)
    with ignoring_broken_stderr():  # `logging` reports a closed stream to stderr, and raises if that is the one.
        logger.warning("%s", redacted(message) if is_console_captured() else message)
