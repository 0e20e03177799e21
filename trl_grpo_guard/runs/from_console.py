"""Reads saved console output and notebooks: the metrics that a trainer printed, among bars and everything else."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .entries import Entry, Note, Row, ended_with, has_training_keys, is_training, logged_name, to_row

# To stay linear, every repeat is possessive, and none can run on over many places where its pattern may start.
_ANSI = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_TRACEBACK = "Traceback (most recent call last):"
# Each branch starts with a literal, which lets `re` skip quickly over other text.
_PIECE = re.compile(
    r"""\{(?P<cells>['"](?:[^{}\r\n]++|\{[^{}\r\n]*+\})*+)\}"""
    r"|step:(?P<verl>[0-9]{1,12}+ - [^\r\n]*+[\r\n]?)"
    r"|/(?<=[0-9]/)(?P<total>[0-9]{1,12}+) \["
    r"|T(?P<traceback>raceback \(most recent call last\):)"
    r"|\r {20,}+(?=[\r\n])|\n {20,}+(?=[\r\n])"  # tqdm wipes its bar
)
_INNER_DICT = re.compile(r"\{[^{}]*+\}")
_CELL = re.compile(r""", *+['"]([^'"]*+)['"]: *+(?:[a-z][a-z0-9.]*+\(|)('[^']*+'|"[^"]*+"|[^,]*+)""")
_VERL_CELL = re.compile(r" - ([^ :]++):(?:[a-z][a-z0-9.]*+\(|)([^\s)]++)[\s)]")
_OPENRLHF_STEP = re.compile(r"(?:Global step|global_step) ([0-9]{1,12})(?::|, eval_metrics:) $")
_COUNT = re.compile(r"(?<![0-9])[0-9]{1,12}$")
_OTHER_BAR = re.compile(r"[a-z)]: ++[0-9]++%")  # "Map: 5%". Only ms-swift and verl label that of training.
_ERROR = re.compile(r"^(?:\[rank\d++\]: )?+((?:\w{1,60}+\.){0,8}+[A-Z][a-z]*+[A-Z]\w{0,99}+)(?::|\r?$)", re.MULTILINE)
_LINE_BREAKS_AFTER_WIPE = 4
_LONGEST_BAR = 300
_LONGEST_TRACEBACK = 100_000
_TRAINERS_KEYS = frozenset({"step", "loss", "eval_loss", "eval_reward", "epoch", "train_runtime"})

# The trainer writes a notebook's table itself, a cell at a time and with nothing inside a cell, so it needs no parser.
_HTML_CELL = re.compile(r"<t[hd]\b[^<>]*+>([^<]*+)")
_HTML_PROGRESS = re.compile(r"""<progress value=['"](\d{1,12})['"] max=['"](\d{1,12})['"]""")
_TRAINING_HEADINGS = ("Step", "Epoch", "Training Loss", "Validation Loss")


@dataclass(frozen=True)
class Bar:
    count: int
    total: int


@dataclass(frozen=True)
class Printed:
    row: Row
    is_redrawn: bool = False  # tqdm wiped its bar to print the row, and so draws it again straight after


Piece = Bar | Printed | Note


def read_console(text: str) -> Iterator[Piece]:
    """What the lines show, each by itself. `with_steps` relates them."""
    text = _ANSI.sub("", text)
    wiped_until = None
    for piece in _PIECE.finditer(text):
        before = text[max(0, piece.start() - _LONGEST_BAR) : piece.start()].rpartition("\n")[2].rpartition("\r")[2]
        if piece["total"]:
            is_other = _OTHER_BAR.search(before) and not re.search(r"Train(ing Progress)?: ", before)
            count = None if is_other else _COUNT.search(before[-13:])
            if count:
                yield Bar(int(count[0]), int(piece["total"]))
        elif piece["verl"]:
            cells = _VERL_CELL.findall(f" - step:{piece['verl']}".replace(" - ", "  - "))
            # Early releases print three decimals, which leaves nothing of a learning rate.
            yield Printed(to_row(cell for cell in cells if cell != ("actor/lr", "0.000")))
            if not piece["verl"][-1].isspace():
                yield Note(remark="The last line has no end, so its last value may be cut short, and was left out.")
        elif piece["traceback"]:
            if re.fullmatch(r"(\[\w+\]: ?)?", before):
                error = _ERROR.search(text[piece.end() : piece.end() + _LONGEST_TRACEBACK].partition(_TRACEBACK)[0])
                yield ended_with(error[1] if error else "an exception")
        elif piece["cells"]:
            cells = [("step", step) for step in _OPENRLHF_STEP.findall(before)]
            flat = _INNER_DICT.sub("", piece["cells"])
            row = to_row(cells + [(key, value.strip("'\")")) for key, value in _CELL.findall("," + flat)])
            if has_training_keys(row):
                yield Printed(row, wiped_until is not None and piece.start() - wiped_until <= _LINE_BREAKS_AFTER_WIPE)
        else:
            wiped_until = piece.end()


def with_steps(pieces: Sequence[Piece]) -> list[Entry]:
    """The rows, with the steps that the bar of training gives them."""
    # Reward functions print dicts too.
    if any(isinstance(piece, Printed) and _TRAINERS_KEYS & piece.row.keys() for piece in pieces):
        pieces = [piece for piece in pieces if not isinstance(piece, Printed) or _TRAINERS_KEYS & piece.row.keys()]
    nearest = [bar for piece, bar in _beside_bars(pieces) if bar and is_training(piece.row)]
    # A full bar is as likely to be that of an evaluation.
    totals = {bar.total for bar in nearest if bar.count < bar.total} or {bar.total for bar in nearest}
    processes: list[list[Piece]] = [[]]
    latest = None
    for piece in pieces:
        if isinstance(piece, Bar):
            if piece.total not in totals:
                continue
            if latest and piece.count < latest.count:
                processes.append([])
            latest = piece
        processes[-1].append(piece)
    return [entry for process in processes for entry in _of_one_process(process)]


def _of_one_process(pieces: list[Piece]) -> Iterator[Entry]:
    pieces = [new for old, new in pairwise([Note(), *pieces]) if not _is_echo(new, old)]
    bars = [piece for piece in pieces if isinstance(piece, Bar)]
    beside = _beside_bars(pieces)
    trained = [(piece, bar) for piece, bar in beside if bar and is_training(piece.row)]
    # Buffered rows come in bursts, and the bar beside a burst says nothing of the steps in it.
    is_buffered = 3 * sum(bar == before for (_, before), (_, bar) in pairwise(trained)) >= len(trained)
    if is_buffered:
        logged_at = _drawn_twice(bars)
        is_enough = len(logged_at) >= len(trained)
        steps = {id(piece): step for (piece, _), step in zip(trained, logged_at, strict=False) if is_enough}
    else:
        steps = {id(piece): bar.count for piece, bar in beside if bar}
    reached = 0
    for piece in pieces:
        if isinstance(piece, Printed):
            yield {"step": steps[id(piece)], **piece.row} if id(piece) in steps else piece.row
        elif isinstance(piece, Note):
            yield piece
        elif piece.count > reached:  # So a traceback before it was not the end.
            reached = piece.count
            yield Note(max_steps=piece.total, state="running")
    if trained and not steps:
        yield Note(reached=trained[-1][1].count)
    elif trained and reached == bars[-1].total:
        yield Note(reached=reached)


def _beside_bars(pieces: Sequence[Piece]) -> list[tuple[Printed, Bar | None]]:
    """tqdm skips drawing when steps are quick, so the bar that it redraws after a row is the more exact."""
    bars: list[Bar] = []
    seen = []
    for piece in pieces:
        if isinstance(piece, Bar):
            bars.append(piece)
        elif isinstance(piece, Printed):
            seen.append((piece, len(bars) + piece.is_redrawn))
    return [(piece, bars[min(count, len(bars)) - 1] if count and bars else None) for piece, count in seen]


def _drawn_twice(bars: list[Bar]) -> Sequence[int]:
    """The steps at which rows were logged, since the bar is drawn again after each. Evaluations add stray ones."""
    twice = list(dict.fromkeys(bar.count for before, bar in pairwise(bars) if bar == before and bar.count))
    gaps = [later - earlier for earlier, later in pairwise(twice)]
    interval = max(set(gaps), key=gaps.count, default=0)
    return [count for count in twice if count == 1 or count % interval == 0] if interval else []


def _is_echo(piece: Piece, earlier: Piece) -> bool:
    """Whether another rank printed the same row. Each rank has its own timings."""
    if not (isinstance(piece, Printed) and isinstance(earlier, Printed) and piece.row.keys() == earlier.row.keys()):
        return False
    compared = (key for key in piece.row if not key.endswith(("time", "per_second")))
    return all(repr(piece.row[key]) == repr(earlier.row[key]) for key in compared)  # NaN equals itself only as text.


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and "nbformat" in document and isinstance(document.get("cells"), list)


def has_training_table(text: str) -> bool:
    return "<th>Step</th>" in text or "<th>Epoch</th>" in text


def read_notebook(notebook: dict[str, Any]) -> Iterator[Entry]:
    """The cells are one log, so a cell that resumes another continues its run."""
    for cell in notebook["cells"]:
        outputs = cell.get("outputs", [])
        # A text is stored as a string, or as a list of its lines.
        shown = "".join("".join(output.get("data", {}).get("text/html", "")) for output in outputs)
        printed = with_steps(list(read_console("".join("".join(output.get("text", "")) for output in outputs))))
        drawn = list(read_training_tables(shown))
        # Stock TRL's table has the loss alone.
        entries = max(drawn, printed, key=lambda each: sum(len(row) for row in each if isinstance(row, dict)))
        if any(isinstance(entry, dict) for entry in entries):
            yield from entries
            yield from (ended_with(str(output["ename"])) for output in outputs if "ename" in output)


def read_training_tables(page: str) -> Iterator[Entry]:
    for part in page.split("</table>"):
        above, _, table = part.rpartition("<table")
        if not has_training_table(table):
            continue
        headings, *lines = ([html.unescape(cell) for cell in _HTML_CELL.findall(line)] for line in table.split("</tr>"))
        names = [_heading_key(heading.strip()) for heading in headings]
        yield from (to_row(zip(names, line, strict=False)) for line in lines if line)
        for done, total in _HTML_PROGRESS.findall(above)[-1:]:
            yield Note(reached=int(done), max_steps=int(total))


def _heading_key(heading: str) -> str:
    """transformers turns `eval_reward_std` into "Reward Std". Unsloth adds training metrics under their own keys."""
    if heading in _TRAINING_HEADINGS or not heading[:1].isupper():
        return logged_name(heading)
    return "eval_" + heading.lower().replace(" ", "_")
