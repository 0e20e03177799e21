"""Several runs in order, the best first, as text and as a page with their curves laid over each other."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor.records import reward_means
from ..monitor.snapshot import SCORES
from ..monitor.text import printable
from ..settings import DEFAULT_REFILL_ROUNDS, GuardSettings
from ..stats.trend import final_mean
from .charts import PALETTE_SIZE, Chart, Curve, Line
from .files import without_secrets
from .rendering import number, page_frame, render, save_page

if TYPE_CHECKING:
    from ..runs.run import Run

_SURE = 2.0  # standard errors
_OFTEN_SWEPT = ("learning_rate", "beta", "num_generations", "loss_type", "temperature", "seed")
_CHOSEN_BY_THE_RUN = ("beta", "refill_rounds")
_GUARD_DEFAULTS = {field.name: field.default for field in fields(GuardSettings)}
_GUARD_DEFAULTS["refill_rounds"] = DEFAULT_REFILL_ROUNDS
# Where a run writes, and what it is called. The path of a model, a template or a dataset is a real difference.
_NO_DIFFERENCE = re.compile(
    r"^_(?!name_or_path$)|(_dir|(output|save|ckpt|checkpoint|log)s?_path|(run|experiment)_name|hub_model_id"
    r"|resume_from_checkpoint|local_rank)$"
)
_SETTINGS_IN_A_TERMINAL = 5
_LONGEST_CELL = 40
_LONGEST_HEADLINE = 90
# These bound the page, which says when it leaves something out.
_LIMITS = {"curves": 100, "settings": 40, "findings": 8}
_CURVES = {
    "guard/shadow/score": Curve("Shadow score", {}, "Held-out prompts, with their own grader."),
    "eval_reward": Curve("Evaluation reward", {}, "Held-out prompts."),
    "reward": Curve("Reward", {}, "On the prompts of training."),
    "completions/mean_length": Curve("Completion length", {}, "The mean, in tokens."),
    "frac_reward_zero_std": Curve("Tied groups", {}, "They teach nothing.", "share"),
    "kl": Curve("KL from the reference", {}, "How far the policy has moved."),
    "entropy": Curve("Entropy", {}, "A fall to 0 before the task is solved is a collapse."),
    "grad_norm": Curve("Gradient norm", {}, "Look for spikes, and for a flat 0.", "log"),
}


@dataclass(frozen=True)
class RankedRun:
    """`error` is the score's standard error. Runs that cannot be told apart share a `rank`."""

    name: str
    run: "Run"
    score: float = math.nan
    error: float = math.nan
    rank: int | None = None

    @property
    def shown_score(self) -> str:
        return number(self.score) + (f" ± {number(float(f'{self.error:.1g}'))}" if math.isfinite(self.error) else "")


@dataclass(frozen=True)
class Leaderboard:
    """Runs with the same rewards, ranked `by` one of `SCORES`."""

    rewards: str
    by: str
    runs: list[RankedRun]

    @property
    def winner(self) -> RankedRun | None:
        """The one that is surely better than another, and than all others that have a score."""
        return self.runs[0] if len(self.runs) > 1 and self.runs[1].rank == 2 else None

    @property
    def conclusion(self) -> str:
        """A sentence on the best two."""
        if len(self.runs) < 2 or self.runs[1].rank is None:
            return f"Fewer than two runs have a {SCORES[self.by]}, so they cannot be compared."
        first, second = self.runs[:2]
        scores = f"{SCORES[self.by]} ends at {first.shown_score}, against {second.shown_score}"
        if self.winner is None:
            return f"{first.name} and {second.name} cannot be told apart: the {scores}."
        problem = f" But it has an open problem, {first.run.verdict.lead}." if first.run.verdict.lead else ""
        return f"{first.name} is better than {second.name}: its {scores}.{problem}"

    @property
    def notes(self) -> list[str]:
        notes = []
        if not self.rewards and len(self.runs) > 1:
            notes.append("The logs do not name their rewards, so these are taken to be alike.")
        if self.winner:
            notes.append(self.conclusion)
        for shared_rank, runs in groupby(self.runs, lambda each: each.rank):
            names = [each.name for each in runs]
            if shared_rank is None:
                notes.append(f"These have no {SCORES[self.by]}, so they are not ranked: {', '.join(names)}.")
            elif len(names) > 1:
                notes.append(f"These cannot be told apart: {', '.join(names)}.")
        return notes


@dataclass(frozen=True)
class Ranking:
    """A leaderboard for each set of rewards.

    Attributes:
        settings: For each setting that differs, its value by the name of each run that has one.
        unreadable: Why each could not be read, by its name.
    """

    leaderboards: list[Leaderboard]
    settings: dict[str, dict[str, object]]
    unreadable: dict[str, str]

    @property
    def runs(self) -> list[RankedRun]:
        return [each for board in self.leaderboards for each in board.runs]

    @property
    def notes(self) -> list[str]:
        notes = [f"Could not read {name}: {why}" for name, why in self.unreadable.items()]
        if len(self.leaderboards) > 1:
            notes.insert(0, "Runs with different rewards are not ranked against each other.")
        return notes

    def title_of(self, board: Leaderboard) -> str:
        rewards = f"Rewards: {board.rewards or 'not named in the log'}. " if len(self.leaderboards) > 1 else ""
        return f"{rewards}The score is the {SCORES[board.by]} over the last fifth of each run."

    def __str__(self) -> str:
        parts = [self._lines_of(board) for board in self.leaderboards] + [self.notes]
        return "\n\n".join("\n".join(map(_one_line, lines)) for lines in parts if lines)

    def _lines_of(self, board: Leaderboard) -> list[str]:
        shown = list(self.settings)[:_SETTINGS_IN_A_TERMINAL]
        rows = [["rank", "run", "status", "steps", "score", "best step", *map(_one_line, shown), "verdict"]]
        for each in board.runs:
            verdict, headline = each.run.verdict, each.run.verdict.headline
            best_step = verdict.best.step if verdict.best else "–"
            values = [str(self.settings[name].get(each.name, "–"))[:_LONGEST_CELL] for name in shown]
            if len(headline) > _LONGEST_HEADLINE:
                headline = f"{headline[: _LONGEST_HEADLINE - 1]}…"
            row = [each.rank or "–", each.name, verdict.status, verdict.step, each.shown_score, best_step]
            rows.append([_one_line(str(cell)) for cell in (*row, *values, headline)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self.title_of(board), *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *board.notes]
        if len(self.settings) > len(shown):
            lines.append(f"The page shows more settings that differ ({len(self.settings) - len(shown)}).")
        return lines


def rank(runs: Mapping[str, "Run"], unreadable: dict[str, str]) -> Ranking:
    """Only runs with the same rewards are ranked against each other. The rewards that most of them share come first."""
    by_rewards: dict[str, dict[str, Run]] = {}
    for name, run in runs.items():
        by_rewards.setdefault(_rewards_of(run), {})[name] = run
    boards = [_leaderboard(rewards, alike) for rewards, alike in by_rewards.items()]
    return Ranking(sorted(boards, key=lambda board: -len(board.runs)), _differences(runs), unreadable)


def write_comparison(ranking: Ranking, path: Path, is_live: bool) -> Path:
    charts = [_charts(board.runs[: _LIMITS["curves"]]) for board in ranking.leaderboards]
    frame = page_frame(is_live, "report.js")
    page = render("comparison.html.jinja", ranking=ranking, charts=charts, look=_look, limits=_LIMITS, **frame)
    return save_page(path, page)


def short_names(places: list[str]) -> list[str]:
    """Without the folders that all of them share, and numbered where they are the same."""
    folders = [Path(place).parent for place in places if Path(place).is_absolute()]
    shared = os.path.join(os.path.commonpath(folders), "") if folders else ""
    seen: Counter[str] = Counter()
    names = []
    for place in places:
        name = place.removeprefix(shared)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _rewards_of(run: "Run") -> str:
    """The reward functions and their weights, as far as the log and the settings show them."""
    names = ", ".join(sorted(reward_means(dict.fromkeys(run.log.keys, math.nan))))
    weights = run.log.settings.get("reward_weights")
    is_weighted = isinstance(weights, list) and any(weight != 1 for weight in weights)
    return f"{names}, with weights {weights}" if is_weighted else names


def _leaderboard(rewards: str, runs: dict[str, "Run"]) -> Leaderboard:
    """By the most trusted score that most of them have. A held-out score needs two measurements."""
    for by in SCORES:
        fewest = 1 if by == "training" else 2
        scores = {name: final_mean(run.scores[by]) for name, run in runs.items() if len(run.scores[by]) >= fewest}
        if 2 * len(scores) > len(runs):
            break
    ranked: list[RankedRun] = []
    for place, name in enumerate(sorted(scores, key=lambda name: -scores[name][0]), start=1):
        score, error = scores[name]
        leader = next((each for each in ranked if each.rank == ranked[-1].rank), None)
        # A run too short to show its noise is put in its place, but ties nothing else.
        errors = [each for each in (error, leader.error if leader else 0) if math.isfinite(each)]
        is_tied = leader is not None and leader.score - score <= _SURE * math.hypot(*errors)
        ranked.append(RankedRun(name, runs[name], score, error, ranked[-1].rank if is_tied else place))
    unscored = [RankedRun(name, run) for name, run in runs.items() if name not in scores]
    return Leaderboard(rewards, by, ranked + unscored)


def _differences(runs: Mapping[str, "Run"]) -> dict[str, dict[str, object]]:
    """For each setting that differs, its value in each run that has one. Those that a sweep varies come first.

    A run may lack a setting because it is of another release, so that is no difference. But a run that lacks one of
    the guard's has its default.
    """
    sides = {name: dict(_flat(without_secrets(run.log.settings))) for name, run in runs.items() if run.log.settings}
    differences = {}
    for setting in (*_OFTEN_SWEPT, *sorted(set().union(*sides.values()))):
        values = {name: side[setting] for name, side in sides.items() if setting in side}
        if setting in _CHOSEN_BY_THE_RUN:  # A config has `None` for them, which says nothing of their value.
            values = {name: value for name, value in values.items() if value is not None}
        compared = list(values.values())
        if setting in _GUARD_DEFAULTS and len(values) < len(sides):
            compared.append(_GUARD_DEFAULTS[setting])
        if not _NO_DIFFERENCE.search(setting) and any(value != compared[0] for value in compared):
            differences[setting] = {name: _shown(value) for name, value in values.items()}
    return differences


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """verl nests its settings. TRL's `*_kwargs` are one setting each, and `None` where they are not given."""
    for name, value in settings.items():
        if isinstance(value, dict) and not str(name).endswith(("_kwargs", "_config")):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _shown(value: Any) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _one_line(text: str) -> str:
    """So that a name cannot pass for a row of the table."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _look(place: int) -> tuple[str, bool]:
    """The colour of a run's curves, and whether they are dashed. There are colours for the best ten."""
    colours = PALETTE_SIZE - 1  # The last is grey.
    return (f"line{place % colours}", place >= colours) if place < 2 * colours else ("resting", False)


def _charts(runs: list[RankedRun]) -> list[Chart]:
    charts = []
    for key, curve in _CURVES.items():
        lines = [
            Line(each.name, key, *_look(place), each.run.points[key])
            for place, each in enumerate(runs)
            if key in each.run.points
        ]
        if lines:
            charts.append(Chart(curve, lines[::-1], shows_extremes=False))  # The best is drawn last, on top.
    return charts
