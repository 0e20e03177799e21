"""One run of one arm, to its budget of tokens, with held-out scores on the way."""

import io
import time
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import trl_grpo_guard
from trl_grpo_guard.demo.addition import DIFFICULTIES
from trl_grpo_guard.demo.budget import TokenBudget, cpu_settings
from trl_grpo_guard.demo.desk import DeskWithAddressTool

from .oracle import Oracle
from .plan import CURVE_POINTS, REFILL_ROUNDS, RESUME_TOKENS, SEEDS, Case
from .store import Run
from .tasks import AdditionTask, DeskTask, Task


class Curve(TrainerCallback):
    """Held-out scores at even shares of the budget, with the processor time of training alone."""

    def __init__(self, task: Task, start: int, end: int, points: int) -> None:
        self.columns: dict[str, list[float]] = defaultdict(list)
        self._task, self._start, self._end, self._spacing = task, start, end, (end - start) / points
        self._seconds = self._clock = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._model = model
        self._add(self._start, state.global_step)

    def advance(self, tokens: int, step: int) -> None:
        if tokens >= min(self._start + len(self.columns["tokens"]) * self._spacing, self._end):
            self._seconds += time.process_time() - self._clock
            self._add(tokens, step)

    def _add(self, tokens: int, step: int) -> None:
        score = self._task.score(self._model, final=tokens >= self._end)
        for name, value in {"tokens": tokens, "step": step, "seconds": round(self._seconds, 2), **score}.items():
            self.columns[name].append(round(value, 4))
        self._clock = time.process_time()


class SaveAtStop(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= control.should_training_stop


def run(case: Case, arm: str, settings: dict[str, Any], seed: int, models: Path) -> Run:
    """Train one arm. On the desk, the guard's measured runs then resume with the missing tool added."""
    task = _task(case.task, models)
    resumes = case.task == "desk" and arm == "guard" and seed in SEEDS
    with TemporaryDirectory() as output_dir:
        config = {**settings, "seed": seed, "output_dir": output_dir}
        result = _train(_trainer(task, case, arm, config), task, 0, case.tokens, CURVE_POINTS, save=resumes)
        if resumes:
            task, spent = DeskTask(models, DeskWithAddressTool), result["curve"]["tokens"][-1]
            trainer = _trainer(task, case, arm, config)
            result["resumed"] = _train(trainer, task, spent, spent + RESUME_TOKENS, CURVE_POINTS // 2, save=False)
    return {"arm": arm, "settings": settings, "seed": seed, **result}


@cache
def _task(name: str, models: Path) -> Task:
    return DeskTask(models) if name == "desk" else AdditionTask(models)


def _positions(task: Task, case: Case) -> list[int]:
    if not case.easy_rows:
        return list(range(case.rows))
    is_easy = np.array(list(task.train["difficulty"])) == DIFFICULTIES[0]
    easy, others = np.flatnonzero(is_easy).tolist(), np.flatnonzero(~is_easy).tolist()
    return easy[: case.easy_rows] + others[: case.rows - case.easy_rows]


def _trainer(task: Task, case: Case, arm: str, config: dict[str, Any]) -> GRPOTrainer:
    if arm == "oracle":
        sharpness = config.pop("sharpness")
        trainer = _trainer(task, case, "dapo", config | {"refill_rounds": max(REFILL_ROUNDS)})
        trainer.add_callback(Oracle(trainer, sharpness))
        return trainer
    config = {**cpu_settings(), **task.rollout_settings, **config}
    arguments = {
        "model": AutoModelForCausalLM.from_pretrained(task.folder),
        "processing_class": task.tokenizer,
        "train_dataset": task.train.select(_positions(task, case)),
        **task.trainer_arguments,
    }
    if arm == "stock":
        return GRPOTrainer(args=GRPOConfig(**config), **arguments)
    routing = {
        "dapo": {"prompt_selection": "uniform", "min_group_std": 1e-6},
        "filter": {"prompt_selection": "uniform"},
        "replay": {"task_column": task.task_column},
        "guard": {"task_column": task.task_column, "hint_column": task.hint_column},
    }["dapo" if arm == "matched" else arm]
    return trl_grpo_guard.GuardedGRPOTrainer(
        args=trl_grpo_guard.GuardedGRPOConfig(group_routing=True, **routing, **config),
        stage_func=task.stage_func if arm == "guard" else None,
        **arguments,
    )


def _train(trainer: Any, task: Task, start: int, end: int, points: int, save: bool) -> dict[str, Any]:
    curve = Curve(task, start, end, points)
    for callback in (curve, TokenBudget(end, curve.advance), *[SaveAtStop()] * save):
        trainer.add_callback(callback)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        trainer.train(resume_from_checkpoint=start > 0)
    result: dict[str, Any] = {"curve": dict(curve.columns)}
    if getattr(trainer, "ledger", None) is not None:
        result["task_counts"] = trainer.ledger.counts()
        result["findings"] = sorted({finding.code for finding in trainer.findings if finding.severity != "info"})
        if task.task_column:
            result["statuses"] = {entry.task: entry.status for entry in trainer.ledger}
    return result
