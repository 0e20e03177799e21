"""Calls users' reward-shaped functions, sync or async, with the arguments that TRL gives a reward function."""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from trl import GRPOTrainer
from trl.trainer.utils import is_async_callable

from ...core.containment import attempt
from ...core.retrying import Scores

RewardShaped = Callable[..., Any]


def as_functions(name: str, given: Any) -> list[Any]:
    functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for function in functions:
        if not callable(function) or isinstance(function, torch.nn.Module | type):
            raise ValueError(f"{name} takes a function or a list of functions, not {function!r:.100}.")
    return functions


def reward_arguments(trainer: GRPOTrainer, rows: list[Any], prompts: Any, completions: Any, ids: Any) -> dict[str, Any]:
    """Taken before the reward functions run, which may change their lists in place."""
    arguments = {column: [row[column] for row in rows] for column in rows[0] if column not in ("prompt", "completion")}
    if trainer.environments is not None:
        arguments["environments"] = trainer.environments
    return arguments | {
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [copy.copy(row) for row in ids],
        "trainer_state": trainer.state,
        "log_extra": lambda *_, **__: None,  # TRL has closed this batch's table by the time that these run.
        "log_metric": trainer._log_metric,
    }


def call(trainer: GRPOTrainer, function: RewardShaped, arguments: dict[str, Any]) -> Any:
    result = function(**arguments)
    if not inspect.iscoroutine(result):
        return result
    if hasattr(trainer, "async_loop"):  # A client that the rewards share belongs to their loop.
        return asyncio.run_coroutine_threadsafe(result, trainer.async_loop).result()
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs a loop.
        return thread.submit(asyncio.run, result).result()


def call_for_scores(trainer: GRPOTrainer, function: RewardShaped, arguments: dict[str, Any]) -> np.ndarray:
    scores = np.array([math.nan if value is None else float(value) for value in call(trainer, function, arguments)])
    if len(scores) != len(arguments["prompts"]):
        raise ValueError(f"{function!r} returned {len(scores)} values for {len(arguments['prompts'])} completions.")
    return np.where(np.isfinite(scores), scores, np.nan)


def marking_failures(functions: Sequence[Any], seconds: list[float], errors: list[str] | None = None) -> list[Any]:
    """TRL turns None into NaN, so a NaN that a function really returned travels as inf, and a judge's failure as −inf.

    Each function's time is put into `seconds`.
    """

    def converted(outcome: Callable[[], Any], rows: int) -> list[Any]:
        rewards, error = (outcome(), None) if errors is None else attempt(outcome)
        if error and errors is not None:
            errors.append(error)
            return [None] * rows
        marked = [math.inf if reward is not None and not -math.inf < reward else reward for reward in rewards]  # type: ignore[union-attr]
        if isinstance(rewards, Scores):
            return [-math.inf if failed else reward for reward, failed in zip(marked, rewards.failed, strict=True)]
        return marked

    def wrap(index: int, function: Any) -> Any:
        def call_sync(**arguments: Any) -> list[Any]:
            start = time.perf_counter()
            rewards = converted(lambda: function(**arguments), len(arguments["prompts"]))
            seconds[index] = time.perf_counter() - start
            return rewards

        async def call_async(**arguments: Any) -> list[Any]:
            start = time.perf_counter()
            await asyncio.wait([task := asyncio.ensure_future(function(**arguments))])
            seconds[index] = time.perf_counter() - start
            return converted(task.result, len(arguments["prompts"]))

        return call_async if is_async_callable(function) else call_sync

    return [each if isinstance(each, torch.nn.Module) else wrap(index, each) for index, each in enumerate(functions)]
