"""Makes records of what a trainer logs, as it does or long afterwards, and of the plain lists of a user's own loop."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..routing.groups import route_groups
from ..settings import RunSettings
from .decisions import Decision
from .monitor import Monitor
from .records import EVALUATION_SET, Logged, StepRecord, numbers_in, with_plain_evaluation_keys
from .rollouts import Rollouts, as_text
from .storage import to_plain
from .text import quoted

_ROWS_ASKED_EACH, _LONGEST_STRIDE = 25, 12


class LogFeed:
    """Gives a `Monitor` the rows that a trainer logs.

    Args:
        last_step: That of the latest training row which the `Monitor` has had.
        carry_out: Called with the decision on each training row.
        is_live: Otherwise nothing is left to decide, and a long log is judged only at every few rows.
    """

    def __init__(
        self,
        monitor: Monitor,
        last_step: int = 0,
        carry_out: Callable[[Decision], None] = lambda decision: None,
        is_live: bool = True,
    ) -> None:
        self.monitor, self._carry_out, self._is_live = monitor, carry_out, is_live
        self._last_step = last_step
        self._rows = 0  # training rows so far

    def take(
        self, step: int, row: Mapping[str, float], final: bool = False, rollouts: Rollouts | None = None, **seen: Any
    ) -> dict[str, float]:
        """Return the metrics that the checks added. `seen` are further fields of the record."""
        if _is_evaluation(row) and not any(key.startswith(("eval_reward", EVALUATION_SET)) for key in row):
            row = with_plain_evaluation_keys(row)
        monitor, logged = self.monitor, Logged.from_row(row, step - self._last_step)
        added: dict[str, float] = {}
        if logged.steps > 0 and not _is_evaluation(row):
            self._last_step, self._rows = step, self._rows + 1
            given = {}
            if monitor.has_own_checks:
                given = self._metrics_of(row, logged)
                monitor.facts.reward_names = list(dict.fromkeys([*monitor.facts.reward_names, *logged.rewards]))
            record = StepRecord(step, final, dict(given), rollouts, monitor.facts, logged, **seen)
            stride = min(1 + self._rows // _ROWS_ASKED_EACH, _LONGEST_STRIDE)
            if self._is_live or monitor.has_own_checks or self._rows % stride == 0:
                self._carry_out(monitor.observe(record, self._is_live))
            else:
                monitor.remember(record)
            added = {name: value for name, value in record.metrics.items() if name not in given}
        elif logged.eval_reward is not None:
            monitor.evaluated(step, logged, self._is_live)
        if logged.eval_reward is not None:
            for reward in (value for key, value in row.items() if key.startswith(EVALUATION_SET)):
                monitor.evaluated(step, Logged(eval_reward=reward), self._is_live)
        return added

    def catch_up(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Judge what a run logged before the guard saw it. That is no reason to stop it now."""
        past = LogFeed(self.monitor, is_live=False)
        for row in history:
            if "train_runtime" not in row:
                past.take(int(row["step"]), numbers_in(row))
        self._last_step = past._last_step

    def recall(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Only remember how the run has gone. What the checks make of it is said at the next step."""
        now = self.monitor.history.step
        for row in history:
            step, numbers = int(row["step"]), numbers_in(with_plain_evaluation_keys(row))
            logged = Logged.from_row(numbers, step - self._last_step if "loss" in row else 0)
            self._last_step += logged.steps
            self.monitor.remember(StepRecord(step, False, {}, None, self.monitor.facts, logged))
        self.monitor.history.move_to(now, final=False)

    def go_on_after(self, history: Iterable[Mapping[str, Any]]) -> None:
        self._last_step = max((int(row["step"]) for row in history if "loss" in row), default=0)

    @staticmethod
    def _metrics_of(row: Mapping[str, float], logged: Logged) -> dict[str, float]:
        """The row, and what it says under the guard's own names, so that one check serves every trainer."""
        known = {"reward/fresh": logged.reward, "completions/truncated": logged.truncated, "kl/value": logged.kl}
        known["ratio/sampler_gap"] = logged.sampler_gap
        own = {name: value for name, value in known.items() if value is not None}
        return own | {key.removeprefix("guard/"): value for key, value in row.items()}


def _is_evaluation(row: Mapping[str, float]) -> bool:
    return "loss" not in row and "reward" not in row and any(key.startswith("eval_") for key in row)


def rollouts_from_groups(
    rewards: Any,
    prompts: Sequence[Any] | None,
    completions: Sequence[Sequence[Any]] | None,
    lengths: Any,
    truncated: Any,
    settings: RunSettings,
) -> Rollouts:
    """`prompts` has one entry for each group. The others have a list for each group, or are `None`."""
    sizes = _sizes("rewards", rewards)
    if not sizes or not all(sizes):
        raise ValueError("rewards needs at least one group, and a reward in every group.")
    for name, given in (("completions", completions), ("lengths", lengths), ("truncated", truncated)):
        if given is not None and _sizes(name, given) != sizes:
            raise ValueError(f"{name} has groups of {_sizes(name, given)}, and rewards has groups of {sizes}.")
    if prompts is not None and (isinstance(prompts, str) or len(prompts) != len(sizes)):
        raise ValueError(f"prompts needs one entry for each of the {len(sizes)} groups.")

    present = np.arange(max(sizes)) < np.array(sizes)[:, None]
    non_finite = present & ~np.isfinite(_table("rewards", rewards, present, none_as=0.0))
    total = np.where(non_finite, np.nan, _table("rewards", rewards, present))
    texts = [list(group) for group in completions] if completions is not None else [[""] * size for size in sizes]
    hashes = None if completions is None else [list(map(_hash, group)) for group in texts]
    prompts = [""] * len(sizes) if prompts is None else list(map(_as_prompt, prompts))
    steps_vary = np.zeros(len(sizes), bool)
    return Rollouts(
        present=present,
        rewards=total[..., None],
        total=total,
        score=total,
        behaviors=np.zeros((*present.shape, 0)),
        lengths=_table("lengths", lengths, present),
        truncated=_table("truncated", truncated, present) > 0,
        prompts=[prompt for prompt in prompts for _ in range(max(sizes))],
        completions=[text for group in texts for text in group + [""] * (max(sizes) - len(group))],
        routes=route_groups(total, total, steps_vary, settings),
        kinds=np.full(len(sizes), "fresh", object),
        tasks=[""] * len(sizes),
        non_finite=non_finite[..., None],
        steps_vary=steps_vary,
        prompt_hashes=np.where(present, 0.0, np.nan),
        completion_hashes=_table("completions", hashes, present),
        knows_truncation=truncated is not None,
    )


def _is_text_or_messages(given: Any) -> bool:
    return isinstance(given, str) or (isinstance(given, list | tuple) and all(isinstance(each, dict) for each in given))


def _as_prompt(given: Any) -> Any:
    """A loop may name its prompts in any way, such as by their rows or their token ids."""
    if given is None:
        return ""
    return given if _is_text_or_messages(given) else str(to_plain(given))


def _hash(completion: Any) -> int:
    if not _is_text_or_messages(completion):
        raise ValueError(f"completions must be text or lists of messages, not {quoted(completion, 80)}.")
    return zlib.crc32(as_text(completion).encode(errors="replace"))


def _sizes(name: str, groups: Any) -> list[int]:
    try:
        if not any(isinstance(group, str) for group in groups):
            return [len(group) for group in groups]
    except TypeError:
        pass
    raise ValueError(f"{name} needs a list for each group, such as [[1, 0, 0], [0, 1]], not {quoted(groups, 80)}.")


def _table(name: str, groups: Any, present: np.ndarray, none_as: float = math.nan) -> np.ndarray:
    table = np.full(present.shape, np.nan)
    if groups is not None:
        rows = groups.tolist() if hasattr(groups, "tolist") else groups
        try:
            table[present] = [none_as if value is None else float(value) for group in rows for value in group]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold one number for each rollout: {error}.") from error
    return table
