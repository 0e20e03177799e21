"""Saved console output: the metrics that a trainer printed, among progress bars and everything else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from .names import names_training
from .rows import Entry, Note, Row, ended_with, is_training, to_row

# To stay linear, every repeat is possessive, and none can run on over many places where its pattern may start.
_ANSI = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_TRACEBACK = "Traceback (most recent call last):"
# Each branch starts with a literal, which lets `re` skip quickly over other text.
_PIECE = re.compile(
    r"""\{(?P<cells>['"](?:[^{}\r\n]++|\{[^{}\r\n]*+\})*+)\}"""
    r"|step:(?P<verl>[0-9]{1,12}+ - [^\r\n]*+[\r\n]?)"
    r"|/(?<=[0-9]/)(?P<total>[0-9]{1,12}+) \["
    r"|T(?P<traceback>raceback \(most recent call last\):)"
    r"|\r {20,}+(?=[\r\n])|\n {20,}+(?=[\r\n])"
)
_INNER_DICT = re.compile(r"\{[^{}]*+\}")
_CELL = re.compile(r""", *+['"]([^'"]*+)['"]: *+(?:[a-z][a-z0-9.]*+\(|)('[^']*+'|"[^"]*+"|[^,]*+)""")
_VERL_CELL = re.compile(r" - ([^ :]++):(?:[a-z][a-z0-9.]*+\(|)([^\s)]++)[\s)]")
_OPENRLHF_STEP = re.compile(r"Global step ([0-9]{1,12}): $")
_COUNT = re.compile(r"(?<![0-9])[0-9]{1,12}$")
_OTHER_BAR = re.compile(r"[a-z)]: ++[0-9]++%")  # "Map: 5%". Only ms-swift and verl label that of training.
_ERROR = re.compile(r"^(?:\[rank\d++\]: )?+((?:\w{1,60}+\.){0,8}+[A-Z][a-z]*+[A-Z]\w{0,99}+)(?::|\r?$)", re.MULTILINE)
_LINE_BREAKS_AFTER_WIPE, _LONGEST_BAR, _LONGEST_TRACEBACK = 4, 300, 100_000
_CUT = Note(remark="The last line has no end, so its last value may be cut short, and was left out.")
_TRAINERS_KEYS = frozenset({"step", "loss", "eval_loss", "epoch", "train_runtime"})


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
    text, wiped_until = _ANSI.sub("", text), None
    for piece in _PIECE.finditer(text):
        before = text[max(0, piece.start() - _LONGEST_BAR) : piece.start()].rpartition("\n")[2].rpartition("\r")[2]
        if piece["total"]:
            is_other = _OTHER_BAR.search(before) and not re.search(r"Train(ing Progress)?: ", before)
            if not is_other and (count := _COUNT.search(before[-13:])):
                yield Bar(int(count[0]), int(piece["total"]))
        elif piece["verl"]:
            cells = _VERL_CELL.findall(f" - step:{piece['verl']}".replace(" - ", "  - "))
            # Early releases print three decimals, which leaves nothing of a learning rate.
            yield Printed(to_row(cell for cell in cells if cell != ("actor/lr", "0.000")))
            yield from [] if piece["verl"][-1].isspace() else [_CUT]
        elif piece["traceback"]:
            yield from [ended_with(_error_after(text, piece.end()))] if re.fullmatch(r"(\[\w+\]: ?)?", before) else []
        elif not piece["cells"]:
            wiped_until = piece.end()
        elif names_training(row := _to_row(piece["cells"], _OPENRLHF_STEP.findall(before))):
            yield Printed(row, wiped_until is not None and piece.start() - wiped_until <= _LINE_BREAKS_AFTER_WIPE)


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
    if 3 * sum(bar == before for (_, before), (_, bar) in pairwise(trained)) < len(trained):
        steps = {id(piece): bar.count for piece, bar in beside if bar}
    else:
        logged_at = _drawn_twice(bars)
        steps = {id(piece): step for (piece, _), step in zip(trained, logged_at, strict=False)}
        steps = steps if len(logged_at) >= len(trained) else {}
    reached = 0
    for piece in pieces:
        if isinstance(piece, Printed):
            yield ({"step": steps[id(piece)]} if id(piece) in steps else {}) | piece.row
        elif isinstance(piece, Note):
            yield piece
        elif piece.count > reached:  # So a traceback before it was not the end.
            reached = piece.count
            yield Note(max_steps=piece.total, state="running")
    if trained and (not steps or reached == bars[-1].total):
        yield Note(reached=trained[-1][1].count if not steps else reached)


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
    return (
        isinstance(piece, Printed)
        and isinstance(earlier, Printed)
        and piece.row.keys() == earlier.row.keys()
        and all(
            repr(v) == repr(earlier.row[key]) or key.endswith(("time", "per_second")) for key, v in piece.row.items()
        )
    )


def _to_row(cells: str, steps: list[str]) -> Row:
    flat = _INNER_DICT.sub("", cells) if "{" in cells else cells
    values = [(key, value.strip("'\")")) for key, value in _CELL.findall("," + flat)]
    return to_row([*(("step", step) for step in steps), *values])


def _error_after(text: str, start: int) -> str:
    named = _ERROR.search(text[start : start + _LONGEST_TRACEBACK].partition(_TRACEBACK)[0])
    return named[1] if named else "an exception"
