"""Scores the latest completions against other rows, through TRL's own call of the rewards."""

import inspect
from collections import deque
from typing import Any

import numpy as np

from ..checks.answers import ANSWER_COLUMNS, answers_differ
from ..monitor.records import RunFacts, SwapResult
from ..routing.assembly import Round
from .compat import TRLTrainer
from .distributed import Ranks, own_randomness
from .rewards import TRLScorer

_ROWS_KEPT = 16  # With one group a step, the other rows are those of earlier steps.
_CONTROL_EVERY = 8  # Each such rollout stays on its own row, which shows how much of a change is a judge's noise.
_NOT_OF_THE_ROW = {
    "prompts",
    "completions",
    "completion_ids",
    "environments",
    "trainer_state",
    "log_extra",
    "log_metric",
}


class Swap:
    def __init__(self, trainer: TRLTrainer, facts: RunFacts, ranks: Ranks) -> None:
        self._trainer, self._facts, self._ranks = trainer, facts, ranks
        self._rows: deque[dict[str, Any]] = deque(maxlen=_ROWS_KEPT)
        self._own_rows: list[dict[str, Any]] = []  # one for each of this rank's latest rollouts
        self._latest: Round | None = None
        self._scorer = TRLScorer(trainer)

    def announcement(self) -> str:
        trainer, every = self._trainer, self._facts.settings.swap_steps
        return (
            f"swap_steps={every}: each reward function is called once more at the first step, the last and every "
            f"{every} between, on {trainer._groups_per_generation * trainer.num_generations:,} completions."
        )

    def keep(self, played: Round) -> None:
        arguments, size = played.arguments, self._trainer.num_generations
        columns = arguments.keys() - _NOT_OF_THE_ROW - set(played.rollout_fields)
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
        rows, differs = [], []
        for place, stays in enumerate(is_control[self._ranks.my_part(len(is_control))]):
            own = self._own_rows[place]
            others = [row for row in self._rows if row is not own]
            row = own if stays else others[place % len(others)]
            differs.append(answers_differ(own, row))
            row = dict.fromkeys(own) | {column: row[column] for column in own if column in row}
            rows.append(row | {field: arguments[field][place] for field in played.rollout_fields})
        with own_randomness(self._ranks.device):
            swapped = self._scorer.score_rollouts(rows, arguments["completions"], arguments["completion_ids"], chosen)
        own_scores = np.where((rollouts.kinds == "stage")[:, None, None], np.nan, rollouts.rewards)
        left_out = ""
        if failed := [names[index] for index in self._scorer.errors]:
            left_out = f"the reward {failed[0]!r} raised on another row"
        if outside:  # What it reads of the rollout moves with the completion, so no change there would mean nothing.
            left_out = (
                "the rewards need an environment" if "environments" in outside else "the rewards come from rollout_func"
            )
        return SwapResult(
            own=own_scores.reshape(swapped.shape),
            swapped=np.where(np.isfinite(swapped), swapped, np.nan),
            is_control=is_control,
            has_answers=any(column in arguments for column in ANSWER_COLUMNS),
            answer_differs=np.concatenate(self._ranks.objects(differs)),
            left_out=left_out,
            sample=lambda place: rollouts.sample(*divmod(place, rollouts.total.shape[1])),
        )


def _asks_for(function: Any, names: list[str]) -> bool:
    return bool(names) and not inspect.signature(function).parameters.keys().isdisjoint(names)
