"""Completions coloured by trainer / sampler, token by token."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ..monitor.snapshot import TokenRow

# A fixed scale in nats, so that rounding stays pale however small the largest gap is.
SHADE_EDGES = (0.01, 0.1, 0.5, 2.0)
TOKEN_BUDGET = 16_000
_BLANK = "■"


@dataclass(frozen=True)
class Cell:
    text: str
    shade: str
    tip: str


@dataclass(frozen=True)
class HeatRow:
    prompt: str
    cells: list[Cell]
    trained: int
    masked: int
    mean_gap: float | None
    left_out: int


def heat_rows(rows: Sequence[TokenRow], with_text: bool) -> list[HeatRow]:
    """The rows share one budget of tokens. Without text, every token is the same blank."""
    return [_heat_row(row, max(TOKEN_BUDGET // len(rows), 1), with_text) for row in rows]


def _heat_row(row: TokenRow, limit: int, with_text: bool) -> HeatRow:
    tokens = list(zip(row.tokens, row.log_ratios, row.trained, strict=False))
    gaps = [abs(ratio) for _, ratio, trained in tokens if trained and ratio is not None and math.isfinite(ratio)]
    cells = []
    for (shade, tip), run in groupby(tokens[:limit], key=lambda token: _look(token[1], token[2])):
        texts = [text if with_text else _BLANK for text, _, _ in run]
        # Tokens with no figure of their own are joined, which keeps long tool replies small.
        cells += [Cell(text, shade, tip) for text in (["".join(texts)] if shade in ("masked", "unmeasured") else texts)]
    trained = sum(trained for _, _, trained in tokens)
    return HeatRow(
        prompt=row.prompt if with_text else "",
        cells=cells,
        trained=trained,
        masked=len(tokens) - trained,
        mean_gap=sum(gaps) / len(gaps) if gaps else None,
        left_out=max(len(tokens) - limit, 0),
    )


def _look(log_ratio: float | None, trained: bool) -> tuple[str, str]:
    if not trained:
        return "masked", "outside the loss"
    if log_ratio is None or not math.isfinite(log_ratio):
        return "unmeasured", "not measured"
    depth = bisect_right(SHADE_EDGES, abs(log_ratio))
    shade = f"{'up' if log_ratio > 0 else 'down'}{depth}" if depth else "even"
    return shade, f"log ratio {log_ratio:+.3g}"
