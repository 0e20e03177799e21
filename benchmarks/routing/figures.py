"""The arithmetic behind the tables. A run's curve holds columns of equal length, one entry for each evaluation."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

Curve = dict[str, list[float]]


def spread(values: Sequence[float], digits: int = 3) -> str:
    """Mean ± standard deviation, and the range."""
    deviation = stdev(values) if len(values) > 1 else math.nan
    return f"{fmean(values):.{digits}f} ± {deviation:.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Point by point. The runs of a case are evaluated at the same shares of the budget."""
    return {name: np.mean([curve[name] for curve in curves], axis=0).tolist() for name in curves[0]}


def cost_to_reach(curve: Curve, target: float, cost: str) -> float:
    """The `cost` column where pass@1 first reaches `target`, between two points by a straight line; else infinity."""
    scores, costs = curve["pass_at_1"], curve[cost]
    index = next((index for index, score in enumerate(scores) if score >= target), None)
    if index is None:
        return math.inf
    if index == 0:
        return costs[0]
    return float(np.interp(target, scores[index - 1 : index + 1], costs[index - 1 : index + 1]))


def share_of_cost(curve: Curve, baseline: Curve, cost: str) -> float:
    """What `curve` spends to reach the baseline's final pass@1, as a share of all that the baseline spent."""
    return cost_to_reach(curve, baseline["pass_at_1"][-1], cost) / baseline[cost][-1]
