"""Turns logged rows into records, as they are logged or long afterwards."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...core.logged import Logged, numbers_in
from ...core.records import StepRecord
from ...engine.monitor import Monitor

_GUARD = "guard/"


class LogFeed:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._last_step = 0  # of the latest training row

    def take(self, step: int, row: Mapping[str, float], final: bool = False) -> dict[str, float]:
        """Return the metrics that the checks added."""
        monitor, logged = self._monitor, Logged.from_row(row, step - self._last_step)
        added: dict[str, float] = {}
        if logged.steps > 0 and not _is_evaluation(row):
            self._last_step = step
            given = self._metrics_of(row, logged) if monitor.has_own_checks else {}
            monitor.facts.reward_names += [name for name in logged.rewards if name not in monitor.facts.reward_names]
            record = StepRecord(step, final, dict(given), None, monitor.facts, logged)
            monitor.observe(record)
            added = {name: value for name, value in record.metrics.items() if name not in given}
        elif logged.eval_reward is not None:
            monitor.step = step
            monitor.evaluated(Logged(eval_reward=logged.eval_reward))
        return added

    def catch_up(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Judge what a run logged before the guard saw it. That is no reason to stop it now."""
        with self._monitor.looking_back():
            for row in history:
                if "train_runtime" not in row:
                    self.take(int(row["step"]), numbers_in(row))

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
