"""The weights of a sampler correction, summed by the length of the completion."""

import numpy as np

LENGTH_BINS = 64  # Quarter octaves, so up to 65,536 tokens.


def kept_by_half(rows: np.ndarray, kept: np.ndarray) -> tuple[float, float]:
    """The mean weight of the shorter half of the rows, and of the longer half, from sums by length."""
    half = rows.sum() / 2
    short = np.clip(half - (rows.cumsum() - rows), 0, rows) / np.maximum(rows, 1)
    return float(kept @ short / half), float(kept @ (1 - short) / half)
