"""Calls of reward-shaped functions: the training rewards, graders and behaviours."""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOTrainer

from ..monitor.errors import catching
from ..rewards import Scores, is_async

Row = dict[str, Any]
RewardShaped = Callable[..., Any]
Seconds = dict[str | int, float]  # spent on each phase of a step, and by each reward function's index
_BATCH = 16


def as_functions(name: str, given: Any) -> list[Any]:
    functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for function in functions:
        if not callable(function) or isinstance(function, torch.nn.Module | type):
            raise ValueError(f"{name} takes a function or a list of functions, not {function!r:.100}.")
    return functions


def as_graders(given: Any) -> list[RewardShaped]:
    """Functions stay as they are. A model, or its name or folder, becomes one."""
    graders = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    wrapped = [RewardModel(each) if isinstance(each, str | Path | torch.nn.Module) else each for each in graders]
    return as_functions("shadow_reward_funcs", wrapped)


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


def call_function(trainer: GRPOTrainer, function: RewardShaped, arguments: dict[str, Any]) -> Any:
    result = function(**arguments)
    if not inspect.iscoroutine(result):
        return result
    if hasattr(trainer, "async_loop"):  # A client that the rewards share belongs to their loop.
        return asyncio.run_coroutine_threadsafe(result, trainer.async_loop).result()
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs a loop.
        return thread.submit(asyncio.run, result).result()


def call_for_scores(trainer: GRPOTrainer, function: RewardShaped, arguments: dict[str, Any]) -> np.ndarray:
    scores = np.array(
        [math.nan if value is None else float(value) for value in call_function(trainer, function, arguments)]
    )
    if len(scores) != len(arguments["prompts"]):
        raise ValueError(f"{function!r} returned {len(scores)} values for {len(arguments['prompts'])} completions.")
    return np.where(np.isfinite(scores), scores, np.nan)


class RewardCalls:
    """Notes how long each reward function takes, and what it returns before TRL has made a tensor of that.

    Args:
        errors: Where given, a function's exception is put here, and its rows go unscored.
    """

    def __init__(self, functions: Sequence[Any], errors: list[str] | None, seconds: Seconds) -> None:
        self._functions, self._errors, self._seconds = functions, errors, seconds
        self._returned: dict[int, Sequence[Any]] = {}

    def wrapped(self) -> list[Any]:
        functions = enumerate(self._functions)
        return [each if isinstance(each, torch.nn.Module) else self._wrap(index, each) for index, each in functions]

    def flags(self, rows: int) -> np.ndarray:
        """(rows, functions, 2): whether inf or NaN was returned, and whether a judge failed.

        TRL's tensor cannot tell them from `None`, by which a function says that a row is not its task.
        """
        flags = np.zeros((rows, len(self._functions), 2), bool)
        for index, rewards in self._returned.items():
            if len(rewards) == rows:
                flags[:, index, 0] = [reward is not None and not math.isfinite(reward) for reward in rewards]
                flags[:, index, 1] = rewards.failed if isinstance(rewards, Scores) else False
        return flags

    def _wrap(self, index: int, function: Any) -> Any:
        def note(rewards: Sequence[Any], start: float) -> Sequence[Any]:
            self._seconds[index] += time.perf_counter() - start
            self._returned[index] = rewards
            return rewards

        def call(**arguments: Any) -> Sequence[Any]:
            start, rewards = time.perf_counter(), [None] * len(arguments["prompts"])
            with catching(self._errors):
                rewards = function(**arguments)
            return note(rewards, start)

        async def call_async(**arguments: Any) -> Sequence[Any]:
            start, rewards = time.perf_counter(), [None] * len(arguments["prompts"])
            with catching(self._errors):
                rewards = await function(**arguments)
            return note(rewards, start)

        return call_async if is_async(function) else call


def unscored(rewards: np.ndarray, non_finite: np.ndarray, failed: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Which rewards must not be trained on. All arrays are (groups, rollouts, functions).

    Dropping only the one reward would count it as 0, which may be the best score. So its whole rollout goes, unless
    the function scored none of the group or has no weight, where 0 ranks nothing.
    """
    ranks_rollouts = non_finite & np.isfinite(rewards).any(axis=1, keepdims=True)
    spoils = (ranks_rollouts | failed) & (np.array(weights) != 0)
    return non_finite | failed | spoils.any(axis=2, keepdims=True)


class RewardModel:
    """Scores a prompt and its completion with the model's first logit, as TRL does for a training reward."""

    def __init__(self, model: Any) -> None:
        model = str(model) if isinstance(model, Path) else model
        name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            if isinstance(model, str):
                with torch.random.fork_rng([]):  # Loading must not move the random stream of training.
                    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"shadow_reward_funcs: cannot load a reward model and its tokenizer from {name!r}: {error}"
            ) from error
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        model.config.pad_token_id = self._tokenizer.pad_token_id  # It scores the last token that is not padding.
        self._model = model.eval()

    def ready_on(self, device: torch.device) -> AbstractContextManager[Any]:
        """A context in which it can score. Under ZeRO-3 transformers shards whatever it loads, so all ranks enter."""
        parameters = list(self._model.parameters())
        if any(hasattr(parameter, "ds_id") for parameter in parameters):
            return cast(AbstractContextManager[Any], import_module("deepspeed").zero.GatheredParameters(parameters))
        if self._model.device.type == "cpu":
            self._model.to(device)
        return nullcontext()

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = [
            text if isinstance(text, str) else self._tokenizer.apply_chat_template(text, tokenize=False)
            for text in texts
        ]
        scores: list[float] = []
        for start in range(0, len(texts), _BATCH):
            inputs = self._tokenizer(
                texts[start : start + _BATCH],
                padding=True,
                padding_side="right",
                add_special_tokens=False,
                return_tensors="pt",
            )
            scores += self._model(**inputs.to(self._model.device)).logits[:, 0].float().tolist()
        return scores
