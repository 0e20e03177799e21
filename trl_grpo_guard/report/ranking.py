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
from typing import TYPE_CHECKING, Any, NamedTuple

from ..monitor import storage
from ..monitor.catalogue import link_of
from ..monitor.records import reward_means
from ..monitor.snapshot import PROGRESS, SCORES, Status
from ..monitor.text import printable
from ..monitor.verdict import issues_of, rules_out_later_steps
from ..settings import DEFAULT_REFILL_ROUNDS, GuardSettings
from ..stats.trend import final_mean
from .charts import PALETTE_SIZE, Chart, Curve, Line, logging_interval
from .files import without_secrets
from .rendering import number, render_page, save_page

if TYPE_CHECKING:
    from ..runs.run import Run

_SURE = 2.0  # standard errors
# A run under the first is too short to judge. With no proof that it learns, so is one under either of the others.
_FEWEST_STEPS = 10
_FEWEST_STEPS_UNPROVEN = 30
_LEAST_SHARE_OF_THE_LONGEST = 0.2
_POINTS_THAT_SHOW_NOISE = 20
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
_REASONS_GIVEN = 2
_LONGEST_CELL = 40
_LONGEST_HEADLINE = 90
# These bound the page, which says when it leaves something out.
_LIMITS = {"curves": 100, "settings": 40}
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


class Answer(NamedTuple):
    """To one of the four questions."""

    status: Status
    short: str
    sentences: list[str]


@dataclass(frozen=True)
class RankedRun:
    """`error` is the score's standard error. Runs that cannot be told apart share a `rank`.

    A run with no rank has a `why_not`, which completes "It ...".
    """

    name: str
    run: "Run"
    score: float = math.nan
    error: float = math.nan
    rank: int | None = None
    why_not: str = ""

    @property
    def is_healthy(self) -> bool:
        return self.rank is not None and self.run.verdict.status == "ok"

    @property
    def shown_score(self) -> str:
        """To the place of its error's first digit, or of the second after a 1."""
        if not 1e-9 * abs(self.score) < self.error < math.inf:
            return number(self.score)
        places = max(-math.floor(math.log10(self.error / 2)), 0)
        return f"{self.score:z,.{places}f} ± {self.error:,.{places}f}"

    @property
    def best(self) -> str:
        """Its best checkpoint, or else its best step."""
        best = self.run.verdict.best
        if best is None:
            return "–"
        return best.checkpoint or f"step {best.step:,}"


@dataclass(frozen=True)
class Leaderboard:
    """Runs with the same rewards, ranked `by` one of `SCORES`. Those with no rank come last."""

    rewards: str
    by: str
    runs: list[RankedRun]

    @property
    def score_name(self) -> str:
        return SCORES[self.by]

    @property
    def leader(self) -> RankedRun | None:
        return self.runs[0] if self.runs[0].rank else None

    @property
    def comparison(self) -> str:
        """A sentence on the leader's score, and on that of the next run with a rank."""
        first = self.runs[0]
        score = f"{self.score_name} averages {first.shown_score}"
        if len(self.runs) < 2 or self.runs[1].rank is None:
            return f"Over the last fifth, its {score}."
        second = self.runs[1]
        scores = f"{score}, against {second.shown_score}"
        if second.rank == first.rank:
            return f"{first.name} and {second.name} cannot be told apart: over the last fifth, the {scores}."
        return f"{first.name} is better than {second.name}: over the last fifth, its {scores}."

    @property
    def notes(self) -> list[str]:
        notes = []
        if not self.rewards and len(self.runs) > 1:
            notes.append("The logs do not name their rewards, so these are taken to be alike.")
        for shared_rank, runs in groupby(self.runs, lambda each: each.rank):
            names = [each.name for each in runs]
            if shared_rank and len(names) > 1:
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
    def answer(self) -> Answer:
        """Which run and which checkpoint to ship, or that there is none."""
        board, *other_boards = self.leaderboards
        leader = board.leader
        unranked = [each for each in self.runs if each.rank is None]
        reasons = [f"{each.name} is not ranked: it {each.why_not}." for each in unranked]
        if len(reasons) > _REASONS_GIVEN:
            reasons = [f"{len(unranked):,} of the {len(self.runs):,} runs are not ranked. The table says why."]
        if leader is None:
            return Answer("not checked", "No run to ship", reasons)
        verdict = leader.run.verdict
        sentences = [board.comparison]
        has_checkpoint = verdict.best is not None and verdict.best.checkpoint is not None
        if not has_checkpoint:
            sentences.append(f"No checkpoint was found{f'; its best was {leader.best}' if verdict.best else ''}.")
        elif verdict.status != "ok":
            sentences.append(f"Its best checkpoint is {leader.best}.")
        if verdict.status == "ok":
            short = (
                f"Ship {leader.name}, {leader.best}" if has_checkpoint else f"{leader.name} leads, with no checkpoint"
            )
        else:
            flaw = f"has an open problem, {verdict.lead}" if verdict.lead else "has no proof that it learns"
            short = f"{leader.name} leads, but {flaw}"
            healthy = next((each for each in self.runs if each.is_healthy), None)
            sentences.append(
                f"The best healthy run is {healthy.name} ({healthy.best})." if healthy else "No run is healthy."
            )
        others = [f"{each.leader.name} ({each.leader.best})" for each in other_boards if each.leader]
        if others:
            sentences.append(f"These lead under other rewards, and cannot be compared with it: {', '.join(others)}.")
        return Answer(verdict.status, short, [*sentences, *reasons])

    @property
    def notes(self) -> list[str]:
        notes = [f"Could not read {name}: {why}" for name, why in self.unreadable.items()]
        if len(self.leaderboards) > 1:
            notes.insert(0, "Runs with different rewards are not ranked against each other.")
        return notes

    @property
    def summary(self) -> list[str]:
        """All that is said beside the tables."""
        of_boards = [note for board in self.leaderboards for note in board.notes]
        return [f"{self.answer.short}.", *self.answer.sentences, *of_boards, *self.notes]

    def records(self) -> list[dict[str, Any]]:
        """The rows of `Runs.table`."""
        records = []
        for board in self.leaderboards:
            for each in board.runs:
                verdict = each.run.verdict
                record = {"run": each.name, "status": verdict.status, "headline": verdict.headline, "score": each.score}
                record["best_step"] = verdict.best and verdict.best.step
                if len(self.leaderboards) > 1:
                    record["rewards"] = board.rewards
                for name, values in self.settings.items():
                    record[f"config.{name}" if name in record else name] = values.get(each.name)
                records.append(record)
        for name, why in self.unreadable.items():
            records.append({"run": name, "status": "unreadable", "headline": why})
        return records

    def title_of(self, board: Leaderboard) -> str:
        rewards = f"Rewards: {board.rewards or 'not named in the log'}. " if len(self.leaderboards) > 1 else ""
        return f"{rewards}The score is the {board.score_name} over the last fifth of each run."

    def __str__(self) -> str:
        answer = self.answer
        parts = [*map(self._lines_of, self.leaderboards), self.notes, [f"{answer.short}.", *answer.sentences]]
        return "\n\n".join("\n".join(map(_one_line, lines)) for lines in parts if lines)

    def _lines_of(self, board: Leaderboard) -> list[str]:
        shown = list(self.settings)[:_SETTINGS_IN_A_TERMINAL]
        rows = [["rank", "run", "status", "steps", "score", "best", *map(_one_line, shown), "verdict"]]
        for each in board.runs:
            verdict = each.run.verdict
            headline = f"not ranked: it {each.why_not}" if each.why_not else verdict.headline
            values = [str(self.settings[name].get(each.name, "–"))[:_LONGEST_CELL] for name in shown]
            if len(headline) > _LONGEST_HEADLINE:
                headline = f"{headline[: _LONGEST_HEADLINE - 1]}…"
            row = [each.rank or "–", each.name, verdict.status, verdict.step, each.shown_score, each.best]
            rows.append([_one_line(str(cell)) for cell in (*row, *values, headline)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self.title_of(board), *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *board.notes]
        if len(self.settings) > len(shown):
            lines.append(f"The page shows more settings that differ ({len(self.settings) - len(shown)}).")
        return lines


def rank(runs: Mapping[str, "Run"], unreadable: dict[str, str]) -> Ranking:
    """Only runs with the same rewards are ranked against each other. The board with the run to ship comes first."""
    by_rewards: dict[str, dict[str, Run]] = {}
    for name, run in runs.items():
        by_rewards.setdefault(_rewards_of(run), {})[name] = run
    boards = [_leaderboard(rewards, alike) for rewards, alike in by_rewards.items()]
    boards.sort(key=lambda board: (board.leader is None, not board.runs[0].is_healthy, -len(board.runs)))
    return Ranking(boards, _differences(runs), unreadable)


def write_comparison(ranking: Ranking, folder: Path) -> Path:
    charts = [_charts(board.runs[: _LIMITS["curves"]]) for board in ranking.leaderboards]
    page = render_page("comparison.html.jinja", ranking=ranking, charts=charts, look=_look, limits=_LIMITS)
    return save_page(folder / storage.GUARD_DIR / "runs.html", page)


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
    longest = max(run.last_step for run in runs.values())
    obstacles = {name: _obstacle(run, longest) for name, run in runs.items()}
    voters = {name for name in runs if not obstacles[name]} or set(runs)
    for by in SCORES:
        fewest = 1 if by == "training" else 2
        scores = {name: _score(run, by) for name, run in runs.items() if len(run.scores[by]) >= fewest}
        if 2 * len(voters & scores.keys()) > len(voters):
            break
    ranked: list[RankedRun] = []
    unranked = []
    for name in sorted(scores, key=lambda name: -scores[name][0]):
        score, error = scores[name]
        if obstacles[name]:
            unranked.append(RankedRun(name, runs[name], score, error, why_not=obstacles[name]))
            continue
        first_of_rank = next((each for each in ranked if each.rank == ranked[-1].rank), None)
        # A run with too few measurements to show its noise is put in its place, but ties nothing else.
        errors = [each for each in (error, first_of_rank.error if first_of_rank else 0) if math.isfinite(each)]
        is_tied = first_of_rank is not None and first_of_rank.score - score <= _SURE * math.hypot(*errors)
        ranked.append(RankedRun(name, runs[name], score, error, ranked[-1].rank if is_tied else len(ranked) + 1))
    ranked.sort(key=lambda each: (each.rank, not each.is_healthy, each.run.best_checkpoint is None))
    for name, run in runs.items():
        if name not in scores:
            unranked.append(RankedRun(name, run, why_not=obstacles[name] or f"has no {SCORES[by]}"))
    return Leaderboard(rewards, by, ranked + unranked)


def _score(run: "Run", by: str) -> tuple[float, float]:
    """The mean over the last fifth, and its standard error.

    A few points cannot tell a curve's bend from its noise. The spread of the rewards then bounds that noise, as no mean
    of a prompt's rollouts varies more than they do.
    """
    series = run.scores[by]
    score, error = final_mean(series)
    if len(series) >= _POINTS_THAT_SHOW_NOISE:
        return score, error
    fifth = series.recent((series.end - series.start) // 5)
    row = next((row for row in run.log.rows if row["step"] == series.end), {})
    if by == "evaluation":
        std = row.get("eval_reward_std")
        prompts = row.get("eval_runtime", 0) * row.get("eval_samples_per_second", 0)
    elif by == "training" and "guard/reward/dataset" not in row:
        std = row.get("reward_std")
        prompts = _prompts_a_step(run.log.settings) * fifth.steps
    else:
        return score, error
    return score, min(error, std / math.sqrt(prompts)) if std and std > 0 and prompts >= 1 else error


def _prompts_a_step(settings: Mapping[str, Any]) -> float:
    """0 where the settings do not say."""
    try:
        steps_a_batch = (
            settings["steps_per_generation"] * settings["num_iterations"] / settings["gradient_accumulation_steps"]
        )
        return settings["generation_batch_size"] / settings["num_generations"] / steps_a_batch
    except (KeyError, TypeError, ZeroDivisionError):
        return 0.0


def _obstacle(run: "Run", longest: int) -> str:
    """Why the run's score says nothing of a model that could be shipped. `longest` is the most steps of its rivals."""
    steps = run.last_step
    verdict = run.verdict
    problems = [issue.finding for issue in issues_of(run.findings, verdict) if issue.is_open_problem]
    for finding in problems:
        if finding.code == "progress.collapse":
            return "collapsed"
        if finding.code == "guard.crashed":
            return f"crashed at step {finding.step:,}"
        if link_of(finding.code) == "hacking" and rules_out_later_steps(finding):
            return f"games its reward ({finding.code})"
        if finding.severity == "error" or rules_out_later_steps(finding) or finding.code == "prompt.uninformative":
            return f"has {finding.code}"
    if run.snapshot.state == "stopped":
        return f"was stopped at step {steps:,}"
    if not run.snapshot.has_ended:
        planned = f" of {run.snapshot.max_steps:,}" if run.snapshot.max_steps else ""
        return f"has not finished, at step {steps:,}{planned}"
    is_proven = any(link.name == PROGRESS and link.status == "ok" for link in verdict.links)
    if steps < (_FEWEST_STEPS if is_proven else max(_FEWEST_STEPS_UNPROVEN, _LEAST_SHARE_OF_THE_LONGEST * longest)):
        return f"is too short to judge, at {steps:,} step{'' if steps == 1 else 's'}"
    return ""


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
        lines = []
        for place, each in enumerate(runs):
            points = each.run.points
            # Under routing, TRL's mean is of the rows that were chosen.
            own_key = "guard/reward/dataset" if key == "reward" and "guard/reward/dataset" in points else key
            if own_key in points:
                lines.append(Line(each.name, own_key, *_look(place), points[own_key], logging_interval(points)))
        if lines:
            charts.append(Chart(curve, lines[::-1], shows_extremes=False))  # The best is drawn last, on top.
    return charts
