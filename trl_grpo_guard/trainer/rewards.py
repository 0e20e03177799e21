"""Calls of reward-shaped functions: the training rewards, graders, behaviours, and rewards of made-up completions."""

import asyncio
import copy
import inspect
import math
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOTrainer
from trl.trainer.utils import is_async_callable

from ..doctor.solutions import all_text_of
from ..monitor.errors import catching
from ..retrying import Scores
from .compat import TRLTrainer, patched
from .distributed import Ranks

Row = dict[str, Any]
RewardShaped = Callable[..., Any]
_BATCH = 16
# TRL prints a whole row that every function leaves unscored, so that travels as inf. An exception is −inf.
_UNSCORED, _RAISED = math.inf, -math.inf
_GIVE_UP_AFTER = 64  # exceptions in a row, as from a judge that is down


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


def timed(functions: Sequence[Any], seconds: list[float], errors: list[str] | None = None) -> list[Any]:
    """The reward functions, each of which puts its time into `seconds`. With `errors`, an exception goes there."""

    def wrap(index: int, function: Any) -> Any:
        def call_sync(**arguments: Any) -> list[Any]:
            start, rewards = time.perf_counter(), [None] * len(arguments["prompts"])
            with catching(errors):
                rewards = function(**arguments)
            seconds[index] = time.perf_counter() - start
            return _marked(rewards)

        async def call_async(**arguments: Any) -> list[Any]:
            start, rewards = time.perf_counter(), [None] * len(arguments["prompts"])
            with catching(errors):
                rewards = await function(**arguments)
            seconds[index] = time.perf_counter() - start
            return _marked(rewards)

        return call_async if is_async_callable(function) else call_sync

    return [each if isinstance(each, torch.nn.Module) else wrap(index, each) for index, each in enumerate(functions)]


def _marked(rewards: Sequence[Any]) -> list[Any]:
    """TRL turns None into NaN, so a NaN that a function returned travels as inf, and a judge's failure as −inf."""
    marked = [math.inf if reward is not None and not -math.inf < reward else reward for reward in rewards]
    if isinstance(rewards, Scores):
        return [-math.inf if failed else reward for reward, failed in zip(marked, rewards.failed, strict=True)]
    return marked


def unscored(rewards: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Which of the marked rewards, of (groups, rollouts, functions), must not be trained on.

    Dropping only the one reward would count it as 0, which may be the best score. So its whole rollout goes, unless
    the function scored none of the group or has no weight, where 0 ranks nothing.
    """
    ranks_rollouts = np.isposinf(rewards) & np.isfinite(rewards).any(axis=1, keepdims=True)
    spoils = (ranks_rollouts | np.isneginf(rewards)) & (np.array(weights) != 0)
    return np.isinf(rewards) | spoils.any(axis=2, keepdims=True)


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

    def to(self, device: torch.device) -> None:
        if self._model.device.type == "cpu":
            self._model.to(device)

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


class TRLScorer:
    """Scores any completions against any rows through TRL's own call of the rewards, in batches as in training."""

    def __init__(self, trainer: TRLTrainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._batch = trainer._groups_per_generation * trainer.num_generations
        self._failures_in_a_row: Counter[int] = Counter()
        self.errors: dict[int, str] = {}

    def cost(self, rows: int, completions: int) -> tuple[int, int]:
        """The calls that each rank makes of a function, and the completions that all of them score."""
        size = _rounded_up(rows * _rounded_up(completions, self._trainer.num_generations), self._ranks.count)
        return math.ceil(size / self._batch), size

    def __call__(
        self, groups: Sequence[tuple[Row, list[Any]]], functions: Collection[int], isolate: bool
    ) -> list[np.ndarray]:
        """A reward may count on whole groups, so each row's completions are filled up with copies."""
        items: list[tuple[Row, Any]] = []
        places = []
        for row, completions in groups:
            places.append(slice(len(items), len(items) + len(completions)))
            size = _rounded_up(len(completions), self._trainer.num_generations)
            items += [(row, completions[index % len(completions)]) for index in range(size)]
        items += items[-1:] * (_rounded_up(len(items), self._ranks.count) - len(items))
        batches = [items[start : start + self._batch] for start in range(0, len(items), self._batch)]
        scored = [self._score(batch[self._ranks.my_part(len(batch))], functions, isolate) for batch in batches]
        self._share_errors()
        return [np.concatenate(scored)[place] for place in places]

    def score_rollouts(
        self, rows: list[Row], completions: list[Any], ids: list[list[int]], functions: Collection[int]
    ) -> np.ndarray:
        """Each rank gives its part of one batch, and gets the rewards of all."""
        rows = [copy.deepcopy(row) for row in rows]  # A row may stand there twice, and a reward may change it.
        completions, ids = copy.deepcopy((completions, ids))
        scores = self._calculate(rows, completions, ids, functions, isolate=False)
        self._share_errors()
        return scores

    def _share_errors(self) -> None:
        self.errors = {i: error for errors in self._ranks.objects(self.errors)[::-1] for i, error in errors.items()}

    def _score(self, items: Sequence[tuple[Row, Any]], chosen: Collection[int], isolate: bool) -> np.ndarray:
        trainer = self._trainer
        rows, completions = (list(map(copy.deepcopy, column)) for column in zip(*items, strict=True))
        texts = [all_text_of(completion) for completion in completions]
        ids = trainer._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return self._calculate(
            rows, completions, [[*each, *trainer.eos_token_ids[:1]] for each in ids], chosen, isolate
        )

    def _calculate(
        self, rows: list[Row], completions: list[Any], ids: list[list[int]], chosen: Collection[int], isolate: bool
    ) -> np.ndarray:
        trainer, prompts = self._trainer, [row["prompt"] for row in rows]
        reward_funcs = [
            self._contained(index, function, isolate) if index in chosen else _leave_unscored
            for index, function in enumerate(trainer.reward_funcs)
        ]
        logs: dict[str, Any] = {name: defaultdict(list) for name in ("_pending_extra_logs", "_pending_metrics")}
        with patched(trainer, reward_funcs=reward_funcs, environments=None, **logs):
            try:
                rewards = trainer._calculate_rewards(rows, prompts, completions, ids)
            except Exception:  # Only a reward model gets here. The other ranks are waiting to gather.
                models = [index for index in chosen if isinstance(reward_funcs[index], torch.nn.Module)]
                if not models:
                    raise
                self.errors = dict.fromkeys(models, traceback.format_exc()) | self.errors
                failed = torch.full((len(rows), len(reward_funcs)), _UNSCORED, device=self._ranks.device)
                failed[:, models] = _RAISED
                rewards = trainer.accelerator.gather(failed)
        scores = rewards.cpu().numpy().astype(float)
        return np.where(scores == _UNSCORED, np.nan, scores)

    def _contained(self, index: int, function: Any, isolate: bool) -> Any:
        def attempt(arguments: dict[str, Any]) -> list[float] | None:
            try:
                scores = call_for_scores(self._trainer, function, arguments)
            except Exception:
                self.errors.setdefault(index, traceback.format_exc())
                self._failures_in_a_row[index] += 1
                return None
            self._failures_in_a_row[index] = 0
            return np.where(np.isnan(scores), _UNSCORED, scores).tolist()

        def score(**arguments: Any) -> list[float]:
            count = len(arguments["prompts"])
            if (scores := attempt(arguments)) is not None:
                return scores
            if not isolate or self._failures_in_a_row[index] > _GIVE_UP_AFTER:
                return [_RAISED] * count
            alone = [
                attempt(
                    {name: value[i : i + 1] if isinstance(value, list) else value for name, value in arguments.items()}
                )
                for i in range(count)
            ]
            return [_RAISED if scores is None else scores[0] for scores in alone]

        return function if isinstance(function, torch.nn.Module) else score


def _leave_unscored(prompts: list[Any], **_: Any) -> list[float]:
    return [_UNSCORED] * len(prompts)


def _rounded_up(count: int, multiple: int) -> int:
    return multiple * math.ceil(count / multiple)
