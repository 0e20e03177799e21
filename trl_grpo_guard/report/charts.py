"""The curves to show, in the order of diagnosis, and their lines on a page. The W&B workspace has the same curves."""

import html
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ..monitor.records import EVALUATION_SET, LOGGED_AS_LARGEST, LOGGED_AS_LATEST, with_current_names
from ..monitor.rollouts import ROUTES
from ..monitor.text import printable
from ..objective.metrics import GRANULARITIES

Points = dict[int, float]  # A key's finite values by step, in order.

ESTIMATED_GAIN = "guard/learning/gain"
PALETTE_SIZE = 6
# A longer curve is drawn as its means over a few buckets, in front of a faint line through the extremes of many.
_MEAN_BUCKETS = 32
_EXTREME_BUCKETS = 200
_ABANDONED_BUCKETS = 16
_MAX_LINES = 12
QUESTIONS = (
    "Is it learning, and fast enough?",
    "What is it learning, and is that what I meant?",
    "If not, why?",
    "Which run, and which checkpoint, do I ship?",
)
TASK_STATUSES = {
    "learning": "Trained on whenever its rows come up.",
    "staged": "Too hard for now, so easier stages or hints of it are trained on.",
    "resting": "Its groups all fail alike, so it is passed over for a few visits.",
    "mastered": "Nearly always solved, so it only comes back for reviews.",
    "blocked": "Never solved, and getting no closer. It is set aside, and tried again now and then.",
}
# TRL and transformers log these for the step of their row, and all else as a mean since the row before.
_OF_ONE_STEP = ("eval_", "learning_rate", "grad_norm", "epoch", "num_tokens", "num_input_tokens_seen")


@dataclass(frozen=True)
class Curve:
    """One chart.

    Attributes:
        lines: Legend label by key of `Trainer.log`. A `*` in a key stands for a name of the user's, and in its label
            for the same name. A curve with such a key has no other.
        hint: How to read it.
        scale: `share` runs from 0 to 1.
    """

    title: str
    lines: dict[str, str]
    hint: str
    scale: Literal["linear", "log", "share"] = "linear"
    stacked: bool = False


@dataclass(frozen=True)
class Section:
    """The curves behind some links of the verdict."""

    name: str
    question: str
    links: tuple[str, ...]
    curves: tuple[Curve, ...]


def key_pattern(key: str) -> str:
    """A regular expression for `key`, with a group for its `*`."""
    return "(.+)".join(map(re.escape, key.split("*")))


_PROGRESS = (
    Curve(
        "Reward",
        {
            "guard/reward/dataset": "whole dataset",
            "guard/reward/fresh": "fresh tasks",
            "reward": "training",
            "eval_reward": "evaluation",
        },
        "It should rise, and stay up. Compare runs on held-out prompts.",
    ),
    Curve(
        "Evidence of learning",
        {"guard/learning/evidence": "evidence"},
        "It climbs while fresh batches agree with the updates before them, and stays near 0 on noise.",
    ),
    Curve(
        "Gain, estimated from the gradients",
        {ESTIMATED_GAIN: "estimate"},
        "For a reward that is too noisy to show it. It stops at the first stage or taught solution.",
    ),
    Curve("Each reward", {"rewards/*/mean": "*"}, "One that never moves teaches nothing."),
    Curve(
        "Learning rate",
        {"learning_rate": "rate", "guard/learning/rate": "steered peak"},
        "A fall that follows a high rate calls for a lower one.",
    ),
)
MEASURED_GAIN = "guard/reward/dataset, less its start"  # It is not logged, so only the page has it.
GAIN_SO_FAR = Curve(
    "Gain so far",
    {MEASURED_GAIN: "measured"},
    "The reward on the whole dataset, less its level at the start. Stages and solutions are not counted.",
)
_PATH = (
    Curve(
        "Success rate",
        {"guard/success/fresh": "fresh tasks", "guard/success/stage": "stages", "guard/success/review": "reviews"},
        "Only fresh tasks count as success. Stages and reviews are easier.",
        "share",
    ),
    Curve(
        "Tasks by status",
        {f"guard/tasks/{status}": status for status in TASK_STATUSES},
        "Tasks should end up mastered.",
        stacked=True,
    ),
)
_SIGNAL = (
    Curve(
        "Routes of groups",
        {f"guard/groups/{route}": route for route in ROUTES},
        "Only the groups marked train carry signal.",
        "share",
        stacked=True,
    ),
    Curve("Reward spread", {"reward_std": "std"}, "With no spread there is nothing to learn from."),
    Curve("Tied groups", {"frac_reward_zero_std": "tied"}, "They teach nothing.", "share"),
    Curve(
        "Make-up of a batch",
        {
            "guard/routing/filled": "filled",
            "guard/routing/stage_share": "stages",
            "guard/routing/review_share": "reviews",
        },
        "Filled is the share that is trained on, after refills.",
        "share",
    ),
    Curve("Refill rounds", {"guard/routing/refill_rounds": "rounds"}, "Each costs one more generation."),
)
_TOKENS = (
    Curve(
        "Completion length",
        {"completions/mean_length": "mean", "completions/max_length": "longest"},
        "Steady growth can mean that length is rewarded.",
    ),
    Curve(
        "Truncated and duplicates",
        {"completions/clipped_ratio": "truncated", "guard/completions/duplicates": "duplicates"},
        "Duplicates rise as the policy grows certain.",
        "share",
    ),
    Curve("Tokens generated", {"guard/tokens/generated": "total"}, "The model's own tokens, refills included."),
)
_SAMPLER = (
    Curve(
        "Sampler gap",
        {
            "guard/ratio/sampler_gap": "mean",
            "guard/ratio/sampler_gap_p99": "99th percentile",
            "guard/ratio/sampler_gap_max": "largest",
        },
        "|trainer − sampler| log-prob. It should be rounding.",
        "log",
    ),
    Curve("Effective sample size", {"guard/ratio/ess": "ESS"}, "It is 100% when the two agree.", "share"),
    Curve(
        "Divergence from the sampler",
        {"guard/ratio/kl": "KL", "guard/ratio/k3": "k3", "guard/ratio/chi2": "χ²"},
        "All are 0 when the two agree.",
    ),
    Curve(
        "Weight kept by the correction",
        {
            "guard/correction/kept": "all",
            "guard/correction/kept_short": "short",
            "guard/correction/kept_long": "long",
        },
        "Long completions should keep as much as short ones.",
    ),
)
_UPDATES = (
    Curve(
        "Entropy",
        {"entropy": "tokens", "guard/entropy/tool": "choice of tool"},
        "A fall to 0 before the task is solved is a collapse.",
    ),
    Curve("Gradient norm", {"grad_norm": "norm"}, "Look for spikes, and for a flat 0."),
    Curve("KL from the reference", {"kl": "KL", "guard/kl/beta": "β"}, "It should settle near kl_target."),
    Curve("Largest KL of a token", {"guard/kl/max": "largest"}, "Spikes here call for kl_clamp.", "log"),
    Curve(
        "Policy shift on a batch",
        {"guard/policy/approx_kl": "approximate KL"},
        "It is 0 until a batch is reused.",
    ),
    Curve(
        "Clipped share",
        {f"guard/policy/{level}/clipped": f"by {level}" for level in GRANULARITIES},
        "What each ratio level would clip.",
        "share",
    ),
    Curve(
        "Ratio spread",
        {f"guard/policy/{level}/spread": f"by {level}" for level in GRANULARITIES},
        "Set it against the clip range.",
    ),
    Curve(
        "Effect of updates",
        {"guard/update/changed_share": "weights changed", "guard/update/skipped": "updates skipped"},
        "Updates below the weights' precision change nothing.",
    ),
)
_HACKING = (
    Curve(
        "Training against shadow score",
        {"guard/shadow/train_score": "training", "guard/shadow/score": "shadow", "guard/shadow/gap": "gap"},
        "The two should rise together.",
    ),
    Curve("Rewards against other rows", {"guard/swap/*": "*"}, "One that checks the answer should pay little here."),
    Curve("Watched behaviours", {"guard/behavior/*": "*"}, "A climb can be a hack that pays."),
)

SECTIONS = (
    Section("Progress", "Is it learning?", ("progress",), _PROGRESS),
    Section("Path", "Does any rollout succeed?", ("path",), _PATH),
    Section("Signal", "Do rewards vary within groups?", ("signal",), _SIGNAL),
    Section("Tokens", "What is trained on?", ("tokens",), _TOKENS),
    Section("Sampler", "Do sampler and trainer agree?", ("sampler",), _SAMPLER),
    Section("Updates", "Does the policy move steadily?", ("reference", "updates"), _UPDATES),
    Section("Hacking", "Is the reward earned?", ("hacking",), _HACKING),
)


@dataclass(frozen=True)
class Line:
    label: str
    key: str
    color: str
    is_other: bool
    points: Points
    interval: int = 1  # steps between the run's rows

    def first_steps(self) -> np.ndarray:
        """For each point, the first of the steps that it stands for."""
        steps = np.array(list(self.points))
        family = self.key.removeprefix("guard/").partition("/")[0] if self.key.startswith("guard/") else ""
        if self.key.startswith(_OF_ONE_STEP) or family in LOGGED_AS_LATEST:
            return steps
        return np.minimum(np.maximum(steps - self.interval, np.append(0, steps[:-1])) + 1, steps)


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
        return not self.curve.stacked and all(len(set(line.points.values())) == 1 for line in lines)

    @property
    def flat_values(self) -> list[float]:
        return list(dict.fromkeys(value for line in self.lines for value in line.points.values()))

    @cached_property
    def spec(self) -> dict[str, Any]:
        """What report.js draws."""
        positive = all(value > 0 for line in self.lines + self.abandoned for value in line.points.values())
        scale = "linear" if self.curve.scale == "log" and not positive else self.curve.scale
        drawn = _on_the_same_steps(self.lines) if self.curve.stacked else self.lines
        lines = [*map(_abandoned_spec, self.abandoned), *map(self._line_spec, drawn)]
        return {"scale": scale, "stacked": self.curve.stacked, "lines": lines}

    def _line_spec(self, line: Line) -> dict[str, Any]:
        steps, values = _arrays(line.points)
        edges = _edges(len(steps), _MEAN_BUCKETS)
        spans = np.column_stack([line.first_steps()[edges[:-1]], steps[edges[1:] - 1]]).tolist()
        spec = _look(line) | _coordinates(*_bucket_means(steps, values, edges)) | {"spans": spans}
        if len(steps) > _MEAN_BUCKETS and self.shows_extremes and not self.curve.stacked:
            spec["extremes"] = _extremes(line, _EXTREME_BUCKETS)
        return spec


def points_by_key(rows: Iterable[Mapping[str, float]]) -> dict[str, Points]:
    """Under the keys that TRL logs today."""
    logged: dict[str, Points] = defaultdict(dict)
    for row in rows:
        step = int(row["step"])
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                logged[key][step] = value
    renamed: dict[str, Points] = {}
    for key, points in logged.items():
        (name,) = with_current_names({key: 0})
        renamed[name] = renamed.get(name, {}) | points  # A resume may have been on a later release.
    return renamed


def logging_interval(metrics: dict[str, Points]) -> int:
    """The usual number of steps between a run's rows of training."""
    steps = list(metrics.get("loss") or metrics.get("reward") or [1])
    return max(int(np.median(np.diff([0, *steps])[-max(len(steps) - 1, 1) :])), 1)


def build_chart(
    curve: Curve,
    metrics: dict[str, Points],
    other: dict[str, Points],
    other_name: str,
    abandoned: Sequence[dict[str, Points]],
) -> Chart:
    """With the lines of a second run, and the steps that each rollback gave up. A stack has no room for either."""
    other = {} if curve.stacked else other
    lines = []
    for index, (key, label) in enumerate(_labels(curve, {**metrics, **other})[:_MAX_LINES]):
        color = label if curve.stacked else f"line{index % PALETTE_SIZE}"
        if key in metrics:
            is_routed = key == "reward" and "guard/reward/dataset" in metrics
            own_label = "fresh tasks and reviews" if is_routed else label
            lines.append(Line(own_label, key, color, False, metrics[key], logging_interval(metrics)))
        if key in other:
            lines.append(Line(f"{label}, {other_name}", key, color, True, other[key], logging_interval(other)))
    # Without routing every task is fresh, and that line would hide under the reward's own.
    if "reward" in metrics and "guard/reward/dataset" not in metrics:
        lines = [line for line in lines if line.key != "guard/reward/fresh"]
    ours = [line for line in lines if not line.is_other and not curve.stacked]
    branches = [_branch(line, stretch[line.key]) for stretch in abandoned for line in ours if line.key in stretch]
    return Chart(curve, lines, branches)


def _bucket_means(steps: np.ndarray, values: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = edges[:-1]
    sizes = np.diff(edges)
    # Dividing first keeps the sum of very large values finite.
    means = np.add.reduceat(values / np.repeat(sizes, sizes), starts)
    return steps[starts + sizes // 2], means


def _extremes(line: Line, buckets: int) -> dict[str, Any]:
    """Each bucket's lowest and highest point, at their own steps, so that no spike is lost."""
    steps, values = _arrays(line.points)
    kept = {0, len(steps) - 1}
    for start, end in pairwise(_edges(len(steps), buckets)):
        kept |= {start + values[start:end].argmin(), start + values[start:end].argmax()}
    order = sorted(kept)
    spec: dict[str, Any] = _coordinates(steps[order], values[order])
    if line.interval > 1:
        spec["spans"] = np.column_stack([line.first_steps()[order], steps[order]]).tolist()
    return spec


def _on_the_same_steps(lines: list[Line]) -> list[Line]:
    """A band that was not logged at a step is empty there."""
    empty = dict.fromkeys(sorted({step for line in lines for step in line.points}), 0.0)
    return [replace(line, points=empty | line.points) for line in lines]


def _branch(line: Line, abandoned: Points) -> Line:
    first = min(abandoned)
    fork = [(step, value) for step, value in line.points.items() if step < first][-1:]
    return replace(line, label=f"{line.label}, abandoned", points=dict(fork) | abandoned)


def _abandoned_spec(line: Line) -> dict[str, Any]:
    return _look(line) | _extremes(line, _ABANDONED_BUCKETS) | {"abandoned": True}


def _look(line: Line) -> dict[str, Any]:
    # Plotly reads a label as HTML.
    label = html.escape(printable(line.label), quote=False)
    is_largest = line.key.removeprefix("guard/") in LOGGED_AS_LARGEST
    return {"label": label, "color": line.color, "dashed": line.is_other, "of": "over" if is_largest else "mean of"}


def _arrays(points: Points) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(points)), np.array(list(points.values()), dtype=float)


def _edges(count: int, most: int) -> np.ndarray:
    buckets = min(count, most)
    return np.arange(buckets + 1) * count // buckets


def _coordinates(steps: np.ndarray, values: np.ndarray) -> dict[str, list[float]]:
    return {"x": steps.tolist(), "y": [float(f"{value:.5g}") for value in values.tolist()]}


def _labels(curve: Curve, metrics: dict[str, Points]) -> list[tuple[str, str]]:
    labels = []
    for key, label in curve.lines.items():
        if "*" in key and key not in metrics:
            matches = filter(None, map(re.compile(key_pattern(key)).fullmatch, sorted(metrics)))
            labels += [(match[0], label.replace("*", match[1])) for match in matches]
        else:
            labels.append((key, label))
        if key == "eval_reward":
            others = [name for name in sorted(metrics) if name.startswith(EVALUATION_SET)]
            labels += [(name, f"evaluation set {name.removeprefix(EVALUATION_SET)}") for name in others]
    return labels
