"""Turns logged rows into records, as they are logged or long afterwards."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..checks.metrics import rollout_means
from ..monitor.decisions import Decision
from ..monitor.logged import Logged, numbers_in
from ..monitor.own_loop import rollouts_from_groups
from ..monitor.records import Evidence, Objective, RunFacts, StepRecord
from ..monitor.rollouts import Rollouts
from ..monitor.watch import Watch
from .names import EVALUATION_SET
from .stored_log import StoredLog

if TYPE_CHECKING:
    import pandas

_GUARD = "guard/"
_ROWS_ASKED_EACH, _LONGEST_STRIDE = 25, 12


class LogFeed:
    """Args:
    is_live: Otherwise nothing is left to decide, and a long log is judged only at every few rows.
    """

    def __init__(
        self,
        watch: Watch,
        last_step: int = 0,
        carry_out: Callable[[Decision], None] = lambda decision: None,
        is_live: bool = True,
    ) -> None:
        self.watch, self._carry_out, self._is_live = watch, carry_out, is_live
        self._last_step, self._rows = last_step, 0  # of the latest training row, and their count

    def take(
        self, step: int, row: Mapping[str, float], final: bool = False, rollouts: Rollouts | None = None, **seen: Any
    ) -> dict[str, float]:
        """Return the metrics that the checks added. `seen` are further fields of the record."""
        watch, logged = self.watch, Logged.from_row(row, step - self._last_step)
        added: dict[str, float] = {}
        if logged.steps > 0 and not _is_evaluation(row):
            self._last_step, self._rows = step, self._rows + 1
            given = self._metrics_of(row, logged) if watch.has_own_checks else {}
            if watch.has_own_checks:
                watch.facts.reward_names = list(dict.fromkeys([*watch.facts.reward_names, *logged.rewards]))
            record = StepRecord(step, final, dict(given), rollouts, watch.facts, logged, **seen)
            if self._is_live or watch.has_own_checks or self._rows % self._stride() == 0:
                self._carry_out(watch.observe(record, self._is_live))
            else:
                watch.remember(record)
            added = {name: value for name, value in record.metrics.items() if name not in given}
        elif logged.eval_reward is not None:
            watch.evaluated(step, logged, self._is_live)
        if logged.eval_reward is not None:
            for reward in (value for key, value in row.items() if key.startswith(EVALUATION_SET)):
                watch.evaluated(step, Logged(eval_reward=reward), self._is_live)
        return added

    def catch_up(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Judge what a run logged before the guard saw it. That is no reason to stop it now."""
        past = LogFeed(self.watch, is_live=False)
        for row in history:
            if "train_runtime" not in row:
                past.take(int(row["step"]), numbers_in(row))
        self._last_step = past._last_step

    def recall(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Only remember how the run has gone. What the checks make of it is said at the next step."""
        now = self.watch.history.step
        for row in history:
            step, numbers = int(row["step"]), numbers_in(row)
            logged = Logged.from_row(numbers, step - self._last_step if "loss" in row else 0)
            self._last_step += logged.steps
            self.watch.remember(StepRecord(step, False, {}, None, self.watch.facts, logged))
        self.watch.history.move_to(now, final=False)

    def _stride(self) -> int:
        return min(1 + self._rows // _ROWS_ASKED_EACH, _LONGEST_STRIDE)

    def go_on_after(self, history: Iterable[Mapping[str, Any]]) -> None:
        self._last_step = max((int(row["step"]) for row in history if "loss" in row), default=0)

    @staticmethod
    def _metrics_of(row: Mapping[str, float], logged: Logged) -> dict[str, float]:
        """The row, and what it says under the guard's own names, so that one check serves every adapter."""
        known = {"reward/fresh": logged.reward, "completions/truncated": logged.truncated, "kl/value": logged.kl}
        known["ratio/sampler_gap"] = logged.sampler_gap
        own = {name: value for name, value in known.items() if value is not None}
        return own | {key.removeprefix(_GUARD): value for key, value in row.items()}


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


def _is_evaluation(row: Mapping[str, float]) -> bool:
    return "loss" not in row and "reward" not in row and any(key.startswith("eval_") for key in row)
