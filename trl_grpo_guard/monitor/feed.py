"""Feeds a `Watch` from the rows that a trainer logs, as they are logged or long afterwards."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .decisions import Decision
from .logged import EVALUATION_SET, Logged, numbers_in, with_plain_evaluation_keys
from .records import StepRecord
from .rollouts import Rollouts
from .watch import Watch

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
        if _is_evaluation(row) and not any(key.startswith(("eval_reward", EVALUATION_SET)) for key in row):
            row = with_plain_evaluation_keys(row)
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
            step, numbers = int(row["step"]), numbers_in(with_plain_evaluation_keys(row))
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


def _is_evaluation(row: Mapping[str, float]) -> bool:
    return "loss" not in row and "reward" not in row and any(key.startswith("eval_") for key in row)
