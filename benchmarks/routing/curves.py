"""The stored runs as small PNG files. A line is the mean over seeds, and its band their range."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .figures import Curve, mean_curve
from .plan import ABLATION_SEEDS, CASES, LABELS, MAIN_ARMS, Case
from .store import Store

COLORS = {"stock": "#777777", "dapo": "#E69F00", "filter": "#CC79A7", "replay": "#009E73", "guard": "#0072B2"}
AXIS_NAMES = {"pass_at_1": "held-out pass@1", "hand_offs": "share handed off"}


def draw(store: Store, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    desk = CASES["desk"]

    figure, (left, right) = _panels(2)
    _compare(left, store, desk, MAIN_ARMS, "pass_at_1")
    _compare(right, store, desk, MAIN_ARMS, "hand_offs")
    figure.savefig(folder / "routing-desk.png")

    figure, (left, right) = _panels(2)
    _compare(left, store, desk, ("filter", "replay", "guard"), "pass_at_1", seeds=len(ABLATION_SEEDS))
    left.set_title("Desk, part by part")
    resumed = [run["resumed"]["curve"] for run in store.measured(desk, "guard")]
    _plot(right, resumed, "pass_at_1", "The other kinds", COLORS["stock"])
    _plot(right, resumed, "missing_tool_kind", "The kind that needs the tool", COLORS["guard"])
    _label(right, "Desk, resumed with the tool", "pass_at_1")
    figure.savefig(folder / "routing-ablation-resume.png")

    figure, panels = _panels(3)
    for axes, name in zip(panels, ("epochs", "single-pass", "mostly-easy"), strict=True):
        _compare(axes, store, CASES[name], MAIN_ARMS, "pass_at_1")
    figure.savefig(folder / "routing-addition.png")


def _panels(count: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(9, 3.3), dpi=100, layout="constrained")
    return figure, figure.subplots(1, count)


def _compare(axes: Axes, store: Store, case: Case, arms: Sequence[str], column: str, seeds: int | None = None) -> None:
    for arm in arms:
        _plot(axes, [run["curve"] for run in store.measured(case, arm)[:seeds]], column, LABELS[arm], COLORS[arm])
    _label(axes, case.title, column)


def _plot(axes: Axes, curves: Sequence[Curve], column: str, label: str, color: str) -> None:
    if not curves:
        return
    thousands = np.array(mean_curve(curves)["tokens"]) / 1000
    values = np.array([curve[column] for curve in curves])
    axes.plot(thousands, values.mean(axis=0), label=label, color=color)
    axes.fill_between(thousands, values.min(axis=0), values.max(axis=0), color=color, alpha=0.18, linewidth=0)


def _label(axes: Axes, title: str, column: str) -> None:
    axes.set(title=title, xlabel="generated tokens, in thousands", ylabel=AXIS_NAMES[column])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")
