"""Turns logged metrics into the lines that the report draws, few enough to keep the page small."""

import html
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..monitor.findings import PastRollback
from ..monitor.logged import EVALUATION_SET
from ..monitor.text import printable
from .curves import Curve, key_pattern
from .runs import Series

# A longer curve is drawn as its means over a few buckets, in front of a faint line through the extremes of many.
MEAN_BUCKETS, EXTREME_BUCKETS = 32, 200
MAX_LINES = 12
_ABANDONED_BUCKETS = 16
PALETTE_SIZE = 6


@dataclass(frozen=True)
class Line:
    label: str
    key: str
    color: str
    is_other: bool
    series: Series


@dataclass(frozen=True)
class Chart:
    curve: Curve
    lines: list[Line]
    abandoned: list[Line] = field(default_factory=list)
    shows_extremes: bool = True

    @property
    def is_flat(self) -> bool:
        """Then its values say all that a picture would. A stack still shows its shares best."""
        lines = self.lines + self.abandoned
        return not self.curve.stacked and all(len(set(line.series.values())) == 1 for line in lines)

    @property
    def flat_values(self) -> list[float]:
        return list(dict.fromkeys(value for line in self.lines for value in line.series.values()))

    def with_abandoned(self, stretches: Sequence[dict[str, Series]]) -> "Chart":
        """Add the steps that each rollback gave up, branching off their line. A stack has no room for them."""
        ours = [line for line in self.lines if not line.is_other and not self.curve.stacked]
        return replace(self, abandoned=[_branch(o, s[o.key]) for s in stretches for o in ours if o.key in s])

    def spec(self, marks: Sequence[tuple[int, str]] = (), rollbacks: Sequence[PastRollback] = ()) -> dict[str, Any]:
        """What report.js draws. `marks` are the steps at which problems began, and their severities."""
        positive = all(value > 0 for line in self.lines + self.abandoned for value in line.series.values())
        scale = "linear" if self.curve.scale == "log" and not positive else self.curve.scale
        lines = [*map(_abandoned_spec, self.abandoned), *map(self._line_spec, self.lines)]
        marked = {"marks": list(marks), "rollbacks": [asdict(each) for each in rollbacks]}
        return {"scale": scale, "stacked": self.curve.stacked, "lines": lines, **marked}

    def _line_spec(self, line: Line) -> dict[str, Any]:
        steps, values = _arrays(line.series)
        edges = _edges(len(steps), MEAN_BUCKETS)
        spans = np.column_stack([steps[edges[:-1]], steps[edges[1:] - 1]]).tolist()
        spec = _look(line) | _points(*_bucket_means(steps, values, edges)) | {"spans": spans}
        if len(steps) > MEAN_BUCKETS and self.shows_extremes and not self.curve.stacked:
            spec["extremes"] = _points(*_bucket_extremes(steps, values, EXTREME_BUCKETS))
        return spec


def build_chart(curve: Curve, metrics: dict[str, Series], other: dict[str, Series], other_name: str) -> Chart | None:
    """`None` when neither run logged any of the curve's keys. A stack has no room for a second run."""
    other = {} if curve.stacked else other
    lines = []
    for index, (key, label) in enumerate(_labels(curve, {**metrics, **other})[:MAX_LINES]):
        color = label if curve.stacked else f"line{index % PALETTE_SIZE}"
        if key in metrics:
            lines.append(Line(label, key, color, False, metrics[key]))
        if key in other:
            lines.append(Line(f"{label}, {other_name}", key, color, True, other[key]))
    # Without routing every task is fresh, and that line would hide under the reward's own.
    if "reward" in metrics and "guard/reward/dataset" not in metrics:
        lines = [line for line in lines if line.key != "guard/reward/fresh"]
    return Chart(curve, lines) if lines else None


def plain_chart(key: str, metrics: dict[str, Series], other: dict[str, Series], other_name: str) -> Chart:
    """A chart for a key that no curve covers."""
    lines = [Line("this run", key, "line0", False, metrics[key])]
    if key in other:
        lines.append(Line(other_name, key, "line0", True, other[key]))
    return Chart(Curve(key, {}, ""), lines)


def _bucket_means(steps: np.ndarray, values: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts, sizes = edges[:-1], np.diff(edges)
    # Dividing first keeps the sum of very large values finite.
    means = np.add.reduceat(values / np.repeat(sizes, sizes), starts)
    return steps[starts + sizes // 2], means


def _bucket_extremes(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bucket's lowest and highest point, at their own steps, so that no spike is lost."""
    kept = {0, len(steps) - 1}
    for start, end in pairwise(_edges(len(steps), most)):
        kept |= {start + values[start:end].argmin(), start + values[start:end].argmax()}
    order = sorted(kept)
    return steps[order], values[order]


def _branch(line: Line, abandoned: Series) -> Line:
    first = min(abandoned)
    fork = [(step, value) for step, value in line.series.items() if step < first][-1:]
    return replace(line, label=f"{line.label}, abandoned", series=dict(fork) | abandoned)


def _abandoned_spec(line: Line) -> dict[str, Any]:
    return _look(line) | _points(*_bucket_extremes(*_arrays(line.series), _ABANDONED_BUCKETS)) | {"abandoned": True}


def _look(line: Line) -> dict[str, Any]:
    # Plotly reads a label as HTML.
    return {"label": html.escape(printable(line.label), quote=False), "color": line.color, "dashed": line.is_other}


def _arrays(series: Series) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(series)), np.array(list(series.values()), dtype=float)


def _edges(count: int, most: int) -> np.ndarray:
    buckets = min(count, most)
    return np.arange(buckets + 1) * count // buckets


def _points(steps: np.ndarray, values: np.ndarray) -> dict[str, list[float]]:
    return {"x": steps.tolist(), "y": [float(f"{value:.5g}") for value in values.tolist()]}


def _labels(curve: Curve, metrics: dict[str, Series]) -> list[tuple[str, str]]:
    labels = []
    for key, label in curve.lines.items():
        if "*" in key:
            matches = filter(None, map(re.compile(key_pattern(key)).fullmatch, sorted(metrics)))
            labels += [(match[0], label.replace("*", match[1])) for match in matches]
        else:
            labels.append((key, label))
        if key == "eval_reward":
            others = [name for name in sorted(metrics) if name.startswith(EVALUATION_SET)]
            labels += [(name, f"evaluation set {name.removeprefix(EVALUATION_SET)}") for name in others]
    return labels
