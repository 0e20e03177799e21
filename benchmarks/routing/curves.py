"""The stored runs as small PNG files. A line is the mean over seeds, and its band their range."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .figures import Curve, mean_curve
from .plan import ARMS, CASES, Case
from .store import Store

STOCK_COLOR = "#777777"
COLORS = {"mixed": "#009E73", "dapo": "#E69F00", "filter": "#CC79A7", "drop": "#D55E00", "guard": "#0072B2"}
COLORS |= {"defaults": COLORS["guard"]}
AXIS_NAMES = {
    "pass_at_1": "held-out pass@1",
    "old_kinds": "pass@1 on the old kinds",
    "tokens": "generated tokens",
}


def draw(store: Store, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure, (left, right) = _panels()
    _compare(left, store, CASES["long-desk"], "pass_at_1")
    _compare(right, store, CASES["forgetting"], "old_kinds")
    figure.savefig(folder / "routing-desk.png")


def _panels() -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(10, 3.8), dpi=100, layout="constrained")
    return figure, figure.subplots(1, 2)


def _compare(axes: Axes, store: Store, case: Case, column: str) -> None:
    for arm in case.arms:
        curves = [run["curve"] for run in store.measured(case, arm)]
        if curves:
            _plot(axes, curves, "tokens", column, ARMS[arm].label.replace("`", ""), COLORS.get(arm, STOCK_COLOR))
    _label(axes, case.title, "tokens", column)


def _plot(axes: Axes, curves: Sequence[Curve], cost: str, column: str, label: str, color: str) -> None:
    costs, values = mean_curve(curves)[cost], np.array([curve[column] for curve in curves])
    axes.plot(costs, values.mean(axis=0), label=label, color=color)
    axes.fill_between(costs, values.min(axis=0), values.max(axis=0), color=color, alpha=0.15, linewidth=0)


def _label(axes: Axes, title: str, cost: str, column: str) -> None:
    axes.set(title=title, xlabel=AXIS_NAMES[cost], ylabel=AXIS_NAMES[column])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="x-small")
