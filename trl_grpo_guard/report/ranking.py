"""Several runs in order, the best first."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..monitor.snapshot import SCORES, Verdict
from ..monitor.text import printable
from ..settings import SHOWN_UNLESS_GIVEN, GuardSettings
from .redaction import without_secrets
from .rendering import number
from .runs import StoredRun

UNREADABLE = "unreadable"
_OFTEN_SWEPT = ("learning_rate", "beta", "num_generations", "loss_type", "temperature", "seed")
_SURE = 2.0  # standard errors
_SETTINGS_IN_A_TERMINAL, _LONGEST_CELL, _LONGEST_HEADLINE = 5, 40, 90
_GUARD_DEFAULTS = {field.name: SHOWN_UNLESS_GIVEN.get(field.name, field.default) for field in fields(GuardSettings)}
# Where a run writes, and what it is called. The path of a model, a template or a dataset is a real difference.
_UNTELLING = re.compile(
    r"^_(?!name_or_path$)|(_dir|(output|save|ckpt|checkpoint|log)s?_path|(run|experiment)_name|hub_model_id"
    r"|resume_from_checkpoint|local_rank)$"
)


@dataclass
class Entrant:
    """Attributes:
    scores: Where each of `SCORES` that it has ended, and the standard error of that.
    rewards: Its reward functions and their weights. Only runs that agree in these are ranked against each other.
    rank: Runs that cannot be told apart share one. A run with no score has none.
    """

    name: str
    run: StoredRun
    verdict: Verdict
    scores: Mapping[str, tuple[float, float]]
    rewards: str
    score: float = math.nan
    error: float = math.nan
    rank: int | None = None

    @property
    def shown_score(self) -> str:
        return number(self.score) + (f" ± {number(float(f'{self.error:.1g}'))}" if math.isfinite(self.error) else "")


@dataclass
class League:
    """Runs with the same rewards, ranked `by` one of `SCORES`, and the names of the settings in which they differ."""

    rewards: str
    by: str
    entrants: list[Entrant]
    settings: list[str]

    @property
    def winner(self) -> Entrant | None:
        """The one that is surely better than another, and than all others that have a score."""
        return self.entrants[0] if self.entrants[1:] and self.entrants[1].rank == 2 else None

    @property
    def conclusion(self) -> str:
        """Of the best two."""
        if len(scored := [each for each in self.entrants if each.rank]) < 2:
            return f"Fewer than two runs have a {SCORES[self.by]}, so they cannot be compared."
        first, second = scored[:2]
        scores = f"{SCORES[self.by]} ends at {first.shown_score}, against {second.shown_score}"
        if self.winner is None:
            return f"{first.name} and {second.name} cannot be told apart: the {scores}."
        doubt = f" But it has an open problem, {first.verdict.lead}." * bool(first.verdict.lead)
        return f"{first.name} is better than {second.name}: its {scores}.{doubt}"

    @property
    def notes(self) -> list[str]:
        ranks = Counter(each.rank for each in self.entrants)
        names = {rank: ", ".join(each.name for each in self.entrants if each.rank == rank) for rank in ranks}
        notes = ["The logs do not name their rewards, so these are taken to be alike."] * (
            not self.rewards and len(self.entrants) > 1
        )
        notes += [self.conclusion] * (self.winner is not None)
        notes += [f"These cannot be told apart: {names[rank]}." for rank in ranks if rank and ranks[rank] > 1]
        return notes + [f"These have no {SCORES[self.by]}, so they are not ranked: {names.get(None)}."] * (
            None in ranks
        )


@dataclass
class Ranking:
    """Attributes:
    settings: For each setting that differs, its value by the name of each run that has one.
    unreadable: Why each could not be read, by its name.
    """

    leagues: list[League]
    settings: dict[str, dict[str, object]]
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def entrants(self) -> list[Entrant]:
        return [entrant for league in self.leagues for entrant in league.entrants]

    def title_of(self, league: League) -> str:
        rewards = f"Rewards: {league.rewards or 'not named in the log'}. " * (len(self.leagues) > 1)
        return f"{rewards}The score is the {SCORES[league.by]} over the last fifth of each run."

    @property
    def notes(self) -> list[str]:
        notes = ["Runs with different rewards are not ranked against each other."] * (len(self.leagues) > 1)
        return notes + [f"Could not read {name}: {why}" for name, why in self.unreadable.items()]

    def __str__(self) -> str:
        parts = []
        for league in self.leagues:
            settings, more = league.settings[:_SETTINGS_IN_A_TERMINAL], league.settings[_SETTINGS_IN_A_TERMINAL:]
            rows = [["rank", "run", "status", "steps", "score", "best step", *settings, "verdict"]]
            for each in league.entrants:
                best = each.verdict.best
                values = [f"{self.settings[name].get(each.name, '–')!s:.{_LONGEST_CELL}}" for name in settings]
                row = [each.rank or "–", each.name, each.verdict.status, each.verdict.step, each.shown_score]
                rows.append([*map(str, [*row, best.step if best else "–", *values]), _cut(each.verdict.headline)])
            notes = league.notes + [f"The page shows more settings that differ ({len(more)})."] * bool(more)
            parts.append("\n".join([_one_line(self.title_of(league)), *_aligned(rows), *map(_one_line, notes)]))
        return "\n\n".join([*parts, *filter(None, ["\n".join(map(_one_line, self.notes))])])


def rank(entrants: Sequence[Entrant], unreadable: dict[str, str]) -> Ranking:
    """The rewards that most runs share come first."""
    sizes = Counter(each.rewards for each in entrants)
    leagues = [_league([e for e in entrants if e.rewards == rewards]) for rewards, _ in sizes.most_common()]
    return Ranking(leagues, _differences(entrants), unreadable)


def _league(entrants: list[Entrant]) -> League:
    """By the most trusted score that most of them have."""
    by = next((by for by in SCORES if 2 * sum(by in each.scores for each in entrants) > len(entrants)), "training")
    for each in entrants:
        each.score, each.error = each.scores.get(by, (math.nan, math.nan))
    scored = sorted((each for each in entrants if by in each.scores), key=lambda each: -each.score)
    leader = None
    for place, each in enumerate(scored, start=1):
        # A run too short to show its noise is put in its place, but ties nothing else.
        errors = [error for error in (each.error, leader.error if leader else 0) if math.isfinite(error)]
        is_tied = leader is not None and leader.score - each.score <= _SURE * math.hypot(*errors)
        leader = leader if is_tied else each
        each.rank = leader.rank if leader and is_tied else place
    unscored = [each for each in entrants if by not in each.scores]
    return League(entrants[0].rewards, by, scored + unscored, list(_differences(entrants)))


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [list(map(_one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _one_line(text: str) -> str:
    """So that a name cannot pass for a row of the table."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_HEADLINE else f"{text[: _LONGEST_HEADLINE - 1]}…"


def _differences(entrants: Sequence[Entrant]) -> dict[str, dict[str, object]]:
    """For each setting that differs, its value in each run that has one. Those that a sweep varies come first.

    A run may lack a setting because it is of another release, so that is no difference. But a run that lacks one of
    the guard's has its default.
    """
    sides = {each.name: dict(_flat(without_secrets(each.run.settings))) for each in entrants if each.run.settings}
    differences = {}
    for name in (*_OFTEN_SWEPT, *sorted({name for side in sides.values() for name in side})):
        values = {run: side[name] for run, side in sides.items() if name in side}
        default = [_GUARD_DEFAULTS[name]] if name in _GUARD_DEFAULTS and len(values) < len(sides) else []
        compared = [*values.values(), *default]
        if not _UNTELLING.search(name) and any(value != compared[0] for value in compared):
            differences[name] = {run: _shown(value) for run, value in values.items()}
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
