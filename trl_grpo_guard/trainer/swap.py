"""Scores the latest completions against other rows, through TRL's own call of the rewards."""

import copy
import inspect
import math
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..doctor.probes import all_text_of
from ..learned.answers import ANSWER_COLUMNS, answer_of
from ..monitor.records import RunFacts, SwapResult
from ..rewards import REWARD_ARGUMENTS
from ..routing.assembly import Round
from ..routing.batches import rounded_up
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .rewards import call_for_scores

Row = dict[str, Any]
# TRL prints a whole row that every function leaves unscored, so that travels as inf. An exception is −inf.
_UNSCORED, _RAISED = math.inf, -math.inf
_GIVE_UP_AFTER = 64  # exceptions in a row, as from a judge that is down
_ROWS_KEPT = 16  # With one group a step, the other rows are those of earlier steps.
_CONTROL_EVERY = 8  # Each such rollout stays on its own row, which shows how much of a change is a judge's noise.


class Swap:
    def __init__(self, trainer: TRLTrainer, facts: RunFacts, ranks: Ranks) -> None:
        self._trainer, self._facts, self._ranks = trainer, facts, ranks
        self._rows: deque[dict[str, Any]] = deque(maxlen=_ROWS_KEPT)
        self._own_rows: list[dict[str, Any]] = []  # one for each of this rank's latest rollouts
        self._latest: Round | None = None
        self._scorer = TRLScorer(trainer)

    def keep(self, played: Round) -> None:
        arguments, size = played.arguments, self._trainer.num_generations
        columns = arguments.keys() - {*REWARD_ARGUMENTS, "environments", *played.rollout_fields}
        first = self._ranks.my_part(played.rollouts.total.size).start
        self._latest, self._own_rows = played, []
        for place, prompt in enumerate(arguments["prompts"]):
            if not place or (first + place) % size == 0:
                self._rows.append({column: arguments[column][place] for column in columns} | {"prompt": prompt})
            self._own_rows.append(self._rows[-1])

    def run(self) -> SwapResult | None:
        """All ranks call it together. A reward that raises on another row is left out from then on."""
        played = self._latest
        if not all(self._ranks.objects(played is not None and len(self._rows) > 1)) or played is None:
            return None
        rollouts, arguments, names = played.rollouts, played.arguments, self._facts.reward_names
        outside = [*played.rollout_fields, *(["environments"] if "environments" in arguments else [])]
        functions = enumerate(self._trainer.reward_funcs)
        chosen = [i for i, each in functions if i not in self._scorer.errors and not _asks_for(each, outside)]
        is_control = np.arange(rollouts.total.size) % _CONTROL_EVERY == _CONTROL_EVERY - 1
        rows, differs, solution_column = [], [], self._facts.settings.solution_column
        for place, stays in enumerate(is_control[self._ranks.my_part(len(is_control))]):
            own = self._own_rows[place]
            others = [row for row in self._rows if row is not own]
            row = own if stays else others[place % len(others)]
            answers = {answer_of(each, solution_column).casefold() for each in (own, row)}
            differs.append(len(answers) > 1 and all(answers))
            row = dict.fromkeys(own) | {column: row[column] for column in own if column in row}
            rows.append(row | {field: arguments[field][place] for field in played.rollout_fields})
        with own_randomness(self._ranks.device):
            swapped = self._scorer.score_rollouts(rows, arguments["completions"], arguments["completion_ids"], chosen)
        own_scores = np.where((rollouts.kinds == "stage")[:, None, None], np.nan, rollouts.rewards)
        # What a reward reads of the rollout moves with the completion, so no change there would mean nothing.
        if "environments" in outside:
            left_out = "the rewards need an environment"
        elif outside:
            left_out = "the rewards come from rollout_func"
        elif self._scorer.errors:
            left_out = f"the reward {names[next(iter(self._scorer.errors))]!r} raised on another row"
        else:
            left_out = ""
        kept = self._ranks.distinct(len(is_control))
        return SwapResult(
            own=own_scores.reshape(swapped.shape)[kept],
            swapped=np.where(np.isfinite(swapped), swapped, np.nan)[kept],
            is_control=is_control[kept],
            has_answers=any(column in arguments for column in (solution_column, *ANSWER_COLUMNS)),
            answer_differs=np.concatenate(self._ranks.objects(differs))[kept],
            left_out=left_out,
            sample=lambda place: rollouts.sample(*divmod(int(kept[place]), rollouts.total.shape[1])),
        )


def _asks_for(function: Any, names: list[str]) -> bool:
    return bool(names) and not inspect.signature(function).parameters.keys().isdisjoint(names)


class Raised(NamedTuple):
    type_name: str
    traceback: str  # It may quote a prompt.


class TRLScorer:
    """Scores any completions against any rows through TRL's own call of the rewards, in batches as in training.

    A score is NaN where the function gave none, and −inf where it raised. With `isolate`, a call that raises is made
    again for each completion alone.
    """

    def __init__(self, trainer: TRLTrainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._batch = trainer._groups_per_generation * trainer.num_generations
        self._failures_in_a_row: Counter[int] = Counter()
        self.errors: dict[int, Raised] = {}  # the first of each function, on any rank

    def cost(self, rows: int, completions: int) -> tuple[int, int]:
        """The calls that each rank makes of a function, and the completions that all of them score."""
        size = rounded_up(rows * rounded_up(completions, self._trainer.num_generations), self._ranks.count)
        return math.ceil(size / self._batch), size

    def __call__(
        self, groups: Sequence[tuple[Row, list[Any]]], functions: Collection[int], isolate: bool
    ) -> list[np.ndarray]:
        """For each row and its completions, return (completions, functions)."""
        trainer = self._trainer
        items: list[tuple[Row, Any]] = []
        places = []
        for row, completions in groups:
            places.append(slice(len(items), len(items) + len(completions)))
            size = rounded_up(len(completions), trainer.num_generations)  # A reward may count on whole groups.
            items += [(row, completions[index % len(completions)]) for index in range(size)]
        items += items[-1:] * (rounded_up(len(items), self._ranks.count) - len(items))
        scored = []
        for start in range(0, len(items), self._batch):
            batch = items[start : start + self._batch]
            rows, completions = map(list, zip(*batch[self._ranks.my_part(len(batch))], strict=True))
            texts = [all_text_of(completion) for completion in completions]
            tokens = trainer._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            ids = [[*each, *trainer.eos_token_ids[:1]] for each in tokens]
            scored.append(self.score_rollouts(rows, completions, ids, functions, isolate))
        return [np.concatenate(scored)[place] for place in places]

    def score_rollouts(
        self, rows: list[Row], completions: list[Any], ids: list[Any], chosen: Collection[int], isolate: bool = False
    ) -> np.ndarray:
        """Each rank gives its part of one batch, and gets the rewards of all."""
        # One may stand there twice, and a reward may change it.
        rows, completions, ids = (list(map(copy.deepcopy, column)) for column in (rows, completions, ids))
        trainer, prompts = self._trainer, [row["prompt"] for row in rows]
        reward_funcs = [
            self._contained(index, function, isolate) if index in chosen else _leave_unscored
            for index, function in enumerate(trainer.reward_funcs)
        ]
        logs: dict[str, Any] = {name: defaultdict(list) for name in ("_pending_extra_logs", "_pending_metrics")}
        with patched(trainer, reward_funcs=reward_funcs, environments=None, **logs):
            try:
                rewards = trainer._calculate_rewards(rows, prompts, completions, ids)
            except Exception as error:  # Only a reward model gets here. The other ranks are waiting to gather.
                models = [index for index in chosen if isinstance(reward_funcs[index], torch.nn.Module)]
                if not models:
                    raise
                self.errors = dict.fromkeys(models, Raised(type(error).__name__, traceback.format_exc())) | self.errors
                failed = torch.full((len(rows), len(reward_funcs)), _UNSCORED, device=self._ranks.device)
                failed[:, models] = _RAISED
                rewards = trainer.accelerator.gather(failed)
        self.errors = {i: error for errors in self._ranks.objects(self.errors)[::-1] for i, error in errors.items()}
        scores = rewards.cpu().numpy().astype(float)
        return np.where(scores == _UNSCORED, np.nan, scores)

    def _contained(self, index: int, function: Any, isolate: bool) -> Any:
        def attempt(arguments: dict[str, Any]) -> list[float] | None:
            try:
                scores = call_for_scores(self._trainer, function, arguments)
            except Exception as error:
                self.errors.setdefault(index, Raised(type(error).__name__, traceback.format_exc()))
                self._failures_in_a_row[index] += 1
                return None
            self._failures_in_a_row[index] = 0
            return np.where(np.isnan(scores), _UNSCORED, scores).tolist()

        def score(**arguments: Any) -> list[float]:
            count = len(arguments["prompts"])
            scores = attempt(arguments)
            if scores is not None:
                return scores
            if not isolate or self._failures_in_a_row[index] > _GIVE_UP_AFTER:
                return [_RAISED] * count
            scores = []
            for i in range(count):
                one = {
                    name: value[i : i + 1] if isinstance(value, list) else value for name, value in arguments.items()
                }
                scores += attempt(one) or [_RAISED]
            return scores

        return function if isinstance(function, torch.nn.Module) else score


def _leave_unscored(prompts: list[Any], **_: Any) -> list[float]:
    return [_UNSCORED] * len(prompts)
