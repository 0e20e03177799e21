"""A notebook's outputs: the table that the trainer draws, and whatever was printed."""

import html
import re
from collections.abc import Iterator
from typing import Any

from .console import read_console, with_steps
from .names import logged_name
from .rows import Entry, Note, ended_with, to_row

# The trainer writes this markup itself, a cell at a time and with nothing inside a cell, so it needs no parser.
_CELL = re.compile(r"<t[hd]\b[^<>]*+>([^<]*+)")
_PROGRESS = re.compile(r"""<progress value=['"](\d{1,12})['"] max=['"](\d{1,12})['"]""")
_HEADING = re.compile(r"<th>(?:Step|Epoch)</th>")
_OF_TRAINING = ("Step", "Epoch", "Training Loss", "Validation Loss")


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and "nbformat" in document and isinstance(document.get("cells"), list)


def has_training_table(text: str) -> bool:
    return _HEADING.search(text) is not None


def read_notebook(notebook: dict[str, Any]) -> Iterator[Entry]:
    """The cells are one log, so a cell that resumes another continues its run."""
    for cell in _dicts(notebook["cells"]):
        outputs = _dicts(cell.get("outputs"))
        shown = "".join(_text(data.get("text/html")) for data in _dicts([out.get("data") for out in outputs]))
        printed = with_steps(list(read_console("".join(_text(output.get("text")) for output in outputs))))
        drawn = list(read_training_tables(shown))
        # Stock TRL's table has the loss alone.
        entries = max(drawn, printed, key=lambda each: sum(len(row) for row in each if isinstance(row, dict)))
        if any(isinstance(entry, dict) for entry in entries):
            yield from entries
            yield from (ended_with(str(output["ename"])) for output in outputs if "ename" in output)


def read_training_tables(page: str) -> Iterator[Entry]:
    for part in page.split("</table>"):
        above, _, table = part.rpartition("<table")
        if has_training_table(table):
            headings, *lines = ([html.unescape(cell) for cell in _CELL.findall(line)] for line in table.split("</tr>"))
            names = [_key(heading.strip()) for heading in headings]
            yield from (to_row(zip(names, line, strict=False)) for line in lines if line)
            yield from (Note(reached=int(done), max_steps=int(total)) for done, total in _PROGRESS.findall(above)[-1:])


def _key(heading: str) -> str:
    """transformers turns `eval_reward_std` into "Reward Std". Unsloth adds training metrics under their own keys."""
    if heading in _OF_TRAINING or not heading[:1].isupper():
        return logged_name(heading)
    return "eval_" + heading.lower().replace(" ", "_")


def _dicts(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _text(lines: Any) -> str:
    return "".join(map(str, lines)) if isinstance(lines, list) else str(lines or "")
