"""The arithmetic behind the tables. A run's curve holds columns of equal length, one entry for each evaluation."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

Curve = dict[str, list[float]]


def spread(values: Sequence[float], digits: int = 3) -> str:
    """Mean ± standard deviation."""
    deviation = stdev(values) if len(values) > 1 else math.nan
    return f"{fmean(values):.{digits}f} ± {deviation:.{digits}f}"


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Point by point. The runs of a case are evaluated at the same shares of the budget."""
    return {name: np.mean([curve[name] for curve in curves], axis=0).tolist() for name in curves[0]}


def area(curve: Curve) -> float:
    """The mean pass@1 over the tokens of a run."""
    # By hand, as NumPy 1 has no `trapezoid` and NumPy 2 drops `trapz`.
    scores = np.array(curve["pass_at_1"])
    return float((scores[:-1] + scores[1:]) / 2 @ np.diff(curve["tokens"]) / curve["tokens"][-1])
