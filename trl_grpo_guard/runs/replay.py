"""Turns logged rows into records, as they are logged or long afterwards."""

from copy import deepcopy
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ..checks.metrics import rollout_means
from ..monitor.feed import LogFeed
from ..monitor.own_loop import rollouts_from_groups
from ..monitor.records import Evidence, Objective, RunFacts
from ..monitor.rollouts import Rollouts
from ..monitor.watch import Watch
from .stored_log import StoredLog

if TYPE_CHECKING:
    import pandas


class Replay:
    """Judges a stored log. Given the same run's log again, it takes only the rows that are new."""

    def __init__(self) -> None:
        self._feed: LogFeed | None = None
        self._taken: list[dict[str, float]] = []

    def __call__(self, log: StoredLog, completions: "pandas.DataFrame | None") -> Watch:
        tables = {} if completions is None else dict(iter(completions.groupby("step")))
        rows = log.rows or [{"step": step} for step in tables]
        # A few stray files say too little of the run to stand in for its logs.
        if 2 * sum(row["step"] in tables for row in rows) <= sum("reward" in row for row in rows):
            tables = {}
        # One rollout for each prompt, as in an evaluation, has text to read but nothing to say of groups.
        has_groups = any(table["group"].duplicated().any() for table in tables.values())
        feed, facts = self._feed, _facts(log, has_rollouts=has_groups)
        # A resume changes rows that were taken. NaN is not equal to itself, but its text is.
        is_same = all(new == old or repr(new) == repr(old) for new, old in zip(rows, self._taken, strict=False))
        if not (feed and is_same and len(rows) > len(self._taken) and feed.watch.facts.evidence == facts.evidence):
            feed, self._taken = LogFeed(Watch.of(facts), is_live=False), []
            feed.watch.begin(0, None)
        feed.watch.facts.planned_steps = log.max_steps or (int(rows[-1]["step"]) if rows else None)
        self._feed, new = None, rows[len(self._taken) :]
        for row in new:
            # An evaluation may yet join the last row, and a last look cannot be taken back. So a copy gets both.
            if row is new[-1] and log.state == "running":
                self._feed, self._taken, feed = feed, rows[:-1], deepcopy(feed)
            step = int(row["step"])
            rollouts = _as_rollouts(tables[step], facts) if step in tables else None
            means = row if rollouts is None or log.rows else rollout_means(rollouts, facts).as_row()
            feed.take(step, means, final=False, rollouts=rollouts)
        feed.watch.take_last_look()
        return feed.watch


def _facts(log: StoredLog, has_rollouts: bool) -> RunFacts:
    facts = RunFacts(evidence=frozenset({Evidence.LOGS, *([Evidence.ROLLOUTS] if has_rollouts else [])}))
    if has_rollouts:
        facts.reward_names, facts.reward_weights = ["reward"], [1.0]
    scaling = {key: log.settings.get(key) for key in ("scale_rewards", "multi_objective_aggregation")}
    facts.objective = Objective.of(SimpleNamespace(**scaling))
    return facts


def _as_rollouts(table: "pandas.DataFrame", facts: RunFacts) -> Rollouts:
    groups: dict[int, list[tuple[str, str, float | None]]] = {}
    for group, prompt, completion, reward in zip(
        *(table[name].tolist() for name in ("group", "prompt", "completion", "reward")), strict=True
    ):
        groups.setdefault(group, []).append((prompt, completion, None if reward != reward else reward))
    texts, rewards = ([[row[column] for row in rows] for rows in groups.values()] for column in (1, 2))
    return rollouts_from_groups(rewards, [rows[0][0] for rows in groups.values()], texts, None, None, facts.settings)
