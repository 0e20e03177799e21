"""Saved console output: the dicts that `Trainer.log` printed, among progress bars and everything else."""

import re
from dataclasses import dataclass
from itertools import pairwise
from string import digits

from .rows import Parsed, Row, is_training, names_training, to_row

# To stay linear, every repeat is possessive, and none can run on over many places where its pattern may start.
_ANSI = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
# Each branch starts with a literal, which lets `re` skip quickly over other text.
_PIECE = re.compile(
    r"""\{(?P<cells>['"](?:[^{}\r\n]++|\{[^{}\r\n]*+\})*+)\}"""
    r"|/(?<=[0-9]/)(?P<total>[0-9]{1,12}+) \["
    r"|\r {20,}+(?=[\r\n])|\n {20,}+(?=[\r\n])"
)
_INNER_DICT = re.compile(r"\{[^{}]*+\}")
_CELL = re.compile(r""", *+['"]([^'"]*+)['"]: *+(?:[a-z][a-z0-9.]*+\(|)('[^']*+'|"[^"]*+"|[^,]*+)""")
_TRACEBACK = "Traceback (most recent call last):"
_ERROR = re.compile(r"^(?:\[rank\d++\]: )?+([A-Za-z_][\w.]{0,100}+)(?::|\r?$)", re.MULTILINE)
_LINE_BREAKS_AFTER_WIPE = 4
_TRAINERS_KEYS = frozenset({"loss", "eval_loss", "epoch", "train_runtime"})


@dataclass(frozen=True)
class _Bar:
    count: int
    total: int


@dataclass
class _Printed:
    row: Row
    bars_before: int
    is_redrawn: bool  # tqdm wiped its bar to print the row, and so draws it again straight after


def parse_console(text: str) -> Parsed:
    printed, bars = _scan(_ANSI.sub("", text))
    # Reward functions print dicts too.
    printed = [line for line in printed if not _TRAINERS_KEYS.isdisjoint(line.row)] or printed
    # A full bar is as likely to be that of loading, generation or evaluation.
    nearest = [bars[seen - 1] for line in printed if is_training(line.row) and (seen := _bars_seen(line, bars))]
    totals = {bar.total for bar in nearest if bar.count < bar.total}
    latest: list[_Bar | None] = [None]
    for bar in bars:
        latest.append(bar if bar.total in totals else latest[-1])
    placed = [(line.row, at) for line in printed if (at := latest[_bars_seen(line, bars)])]
    if _bars_keep_pace([(row, bar) for row, bar in placed if is_training(row)]):
        for row, bar in placed:
            row.setdefault("step", bar.count)
    return Parsed([line.row for line in printed], placed[-1][1].total if placed else None, error=_last_error(text))


def _last_error(text: str) -> str:
    """The type of an exception whose traceback follows the last logged step."""
    _, traceback, rest = text[max(text.rfind("'loss'"), text.rfind('"loss"'), 0) :].rpartition(_TRACEBACK)
    named = _ERROR.search(rest[:100_000]) if traceback else None
    return named[1] if named else ""


def _scan(text: str) -> tuple[list[_Printed], list[_Bar]]:
    printed: list[_Printed] = []
    bars: list[_Bar] = []
    wiped_until = None
    for piece in _PIECE.finditer(text):
        if piece["total"]:
            before = text[max(0, piece.start() - len(piece["total"])) : piece.start()]
            bars.append(_Bar(int(before[len(before.rstrip(digits)) :]), int(piece["total"])))
        elif not piece["cells"]:
            wiped_until = piece.end()
        elif names_training(row := _to_row(piece["cells"])):
            is_redrawn = wiped_until is not None and piece.start() - wiped_until <= _LINE_BREAKS_AFTER_WIPE
            if printed and printed[-1].bars_before == len(bars) and _is_echo(row, printed[-1].row):
                printed[-1].is_redrawn |= is_redrawn
            else:
                printed.append(_Printed(row, len(bars), is_redrawn))
    return printed, bars


def _to_row(cells: str) -> Row:
    flat = _INNER_DICT.sub("", cells) if "{" in cells else cells
    return to_row([(key, value.strip("'\")")) for key, value in _CELL.findall("," + flat)])


def _bars_seen(line: _Printed, bars: list[_Bar]) -> int:
    """tqdm skips drawing when steps are quick, so the bar after a row is more exact than the one before."""
    return min(line.bars_before + line.is_redrawn, len(bars))


def _bars_keep_pace(placed: list[tuple[Row, _Bar]]) -> bool:
    """Buffered output comes in bursts, and the bar beside a burst says nothing of the steps in it."""
    stalls = sum(bar == before and not _is_echo(row, earlier) for (earlier, before), (row, bar) in pairwise(placed))
    return 3 * stalls < len(placed)


def _is_echo(row: Row, earlier: Row) -> bool:
    """Whether another rank printed the same row. Each rank has its own timings."""
    return row.keys() == earlier.keys() and all(
        repr(value) == repr(earlier[key]) or key.endswith(("time", "per_second")) for key, value in row.items()
    )
