"""One run of one arm, to its budget of tokens, with held-out scores on the way."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from trl_grpo_guard.demo.run import TokenBudget

from ..common import build, train_quietly
from .plan import ARMS, Case
from .store import Run, Settings
from .tasks import TASKS, ForgettingTask, Task


class Curve(TrainerCallback):
    """Held-out scores at even shares of the budget, with the processor time of training alone."""

    def __init__(self, score: Callable[..., dict[str, float]], budget: int, points: int) -> None:
        self.columns: dict[str, list[float]] = defaultdict(list)
        self._score, self._budget, self._spacing = score, budget, budget / points
        self._seconds = self._clock = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._score = partial(self._score, model)
        self._add(0, 0)

    def advance(self, tokens: int, step: int) -> None:
        if tokens >= min(len(self.columns["tokens"]) * self._spacing, self._budget):
            self._seconds += time.process_time() - self._clock
            self._add(tokens, step)

    def _add(self, tokens: int, step: int) -> None:
        score = self._score(final=tokens >= self._budget)
        for name, value in {"tokens": tokens, "step": step, "seconds": round(self._seconds, 2), **score}.items():
            self.columns[name].append(round(value, 4))
        self._clock = time.process_time()


def run(models: Path, case: Case, arm: str, settings: Settings, seed: int) -> Run:
    task, tokens_by_kind = _task(case.name, models), Counter[str]()
    options = task.rollout_settings | task.trainer_arguments | settings | ARMS[arm].settings
    rows = task.train.select(range(case.rows)) if case.rows else task.train
    is_stock = "group_routing" not in options
    if not is_stock:  # Neither changes a weight, and both take time.
        options |= {"ratio_audit": False, "rollout_log_mb": 0}
    if options.get("group_routing") and "prompt_selection" not in options:
        options |= {"task_column": task.task_column, "hint_column": task.hint_column, "stage_func": task.stage_func}
    if arm.startswith("mixed"):
        rows = Dataset.from_list([row | stage for row in rows.to_list() for stage in [*task.stage_func(row), {}]])
    if isinstance(task, ForgettingTask):
        options["reward_funcs"] = _counting(options["reward_funcs"], tokens_by_kind)
    curve = Curve(task.score, case.tokens, case.points)
    with TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(task.folder)
        options |= {"model": model, "processing_class": task.tokenizer}
        options |= {"train_dataset": rows, "seed": seed, "output_dir": folder}
        trainer = train_quietly(build(is_stock, callbacks=[curve, TokenBudget(case.tokens, curve.advance)], **options))
    result: Run = {"curve": dict(curve.columns)}
    if tokens_by_kind:
        result["old_tokens"] = sum(tokens_by_kind[kind] for kind in ForgettingTask.OLD_KINDS)
    if not is_stock:
        result["findings"] = sorted({finding.code for finding in trainer.findings if finding.is_problem})
    if not is_stock and options.get("task_column"):
        result["statuses"] = {entry.task: entry.status for entry in trainer.ledger}
    return result


@cache
def _task(name: str, models: Path) -> Task:
    return TASKS[name](models)


def _counting(reward: Callable[..., list[float]], tokens: Counter[str]) -> Callable[..., list[float]]:
    @wraps(reward)
    def counted(**columns: Any) -> list[float]:
        for kind, ids in zip(columns["kind"], columns["completion_ids"], strict=True):
            tokens[kind] += len(ids)
        return reward(**columns)

    return counted
