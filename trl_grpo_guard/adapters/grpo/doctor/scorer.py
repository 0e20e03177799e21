"""Scores made-up completions through TRL's own call of the rewards, in batches of the shape that training has."""

import copy
import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ....audit.doctor.solutions import all_text_of
from ...ranks import Ranks
from .. import functions
from ..isolation import swapped
from ..tapped import TappedTrainer
from .dataset import Row

# TRL prints a whole row that every function leaves unscored, so that travels as inf. An exception is −inf.
_UNSCORED, _RAISED = math.inf, -math.inf
_GIVE_UP_AFTER = 64  # exceptions in a row, as from a judge that is down


class TRLScorer:
    def __init__(self, trainer: TappedTrainer) -> None:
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
        self.errors = {i: error for errors in self._ranks.objects(self.errors)[::-1] for i, error in errors.items()}
        return [np.concatenate(scored)[place] for place in places]

    def _score(self, items: Sequence[tuple[Row, Any]], chosen: Collection[int], isolate: bool) -> np.ndarray:
        trainer = self._trainer
        rows, completions = (list(map(copy.deepcopy, column)) for column in zip(*items, strict=True))
        prompts, texts = [row["prompt"] for row in rows], [all_text_of(completion) for completion in completions]
        ids = trainer._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        ids = [[*each, *trainer.eos_token_ids[:1]] for each in ids]
        reward_funcs = [
            self._contained(index, function, isolate) if index in chosen else _leave_unscored
            for index, function in enumerate(trainer.reward_funcs)
        ]
        logs: dict[str, Any] = {name: defaultdict(list) for name in ("_pending_extra_logs", "_pending_metrics")}
        with swapped(trainer, reward_funcs=reward_funcs, environments=None, **logs):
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
                scores = functions.call_for_scores(self._trainer, function, arguments)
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
