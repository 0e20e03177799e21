"""Tables for a notebook, where an object shows itself through `_repr_html_`."""

from collections.abc import Iterable, Sequence
from html import escape

from .text import printable

_CELL = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'


def html_table(columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_CELL}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    above = f'<p style="white-space: pre-wrap"><b>{_escaped(caption)}</b></p>' if caption else ""
    body = "".join(line("td", row) for row in rows)
    # The classes keep Jupyter from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{above}<table>{line("th", columns)}{body}</table></div>'


def _escaped(value: object) -> str:
    return escape(printable(str(value)))
